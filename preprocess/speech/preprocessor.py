"""Speech as a `Preprocessor`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feedline.config.source import SourceSettings
from feedline.config.splits import Splits
from feedline.errors import BadFile
from feedline.preprocess.output.splits import Cuts
from feedline.preprocess.preprocessor import Converted, Fit, FitInput, Preprocessor
from feedline.preprocess.sources.discovery import Discovery, Unread
from feedline.preprocess.sources.fields import FieldValues
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.labels import tidy
from feedline.preprocess.sources.leftovers import extension_of
from feedline.preprocess.sources.python_source import PythonExample, RunPython, SpooledSource, leave_out_mixed_fields
from feedline.preprocess.sources.source import Source, digest
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.sources.split_names import split_in_name
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.advice import IF_TRANSCRIPTS, name_text_beside_audio
from feedline.preprocess.speech.convert import convert
from feedline.preprocess.speech.discover import discover, packs_digest
from feedline.preprocess.speech.reading import SPOOLED_TARGET, TARGET_KEY, has_target, read_unit
from feedline.preprocess.speech.speed_copies import with_speed_copies
from feedline.preprocess.speech.tokens import fit_vocabulary, given_vocabulary
from feedline.preprocess.speech.utterances import ParquetCell, Utterance
from feedline.preprocess.transforms import Transforms
from feedline.speech.config import NEWER_FEATURE_KEYS, SpeechPreprocessSettings
from feedline.speech.features.extractor import feature_keys
from feedline.speech.features.mel import MelTransform
from feedline.speech.features.normalization import SMALLEST_STD
from feedline.speech.stored import TARGET_PREFIX


class SpeechPreprocessor(Preprocessor):
    kind = "speech"
    reads_globs = True
    id_labels = ("text", "speaker")
    transform_keys = ("audio", "sample_rate", "speaker", "text", TARGET_KEY)
    own_names = ("audio", "sample_rate", "text", "features")

    def __init__(self, settings: SpeechPreprocessSettings) -> None:
        super().__init__(settings)
        self._settings = settings.speech
        self._is_only_source = len(settings.source) == 1
        self._mel = MelTransform(settings.speech)
        given_vocabulary(settings.speech.vocabulary)  # A fault in it shows now, not after hours of converting.
        # Shards hold text, not tokens, so a new vocabulary redoes none of them. Nor do new copies.
        self.shard_settings = settings.speech.model_dump(exclude={"vocabulary", "speeds"}, exclude_defaults=True)

    def discover(self, source: SourceSettings, files: FileList, found: Discovery) -> None:
        discover(source, files, found)
        has_text = "{text}" in (source.id_pattern or "") or found.sources.has_label("text").any()
        if found.sources and not has_text:
            has_labels = bool(source.id_pattern or found.sources.has_fields().any())
            name_text_beside_audio(files, folder_of(source), found, has_labels=has_labels)
        if len(splits := found.sources.splits()) == 1:
            # A single subset is simply the data at hand, whatever the corpus calls it, unless there are other sources.
            split = None if self._is_only_source else splits.pop() or split_in_name(source.root.name)
            found.sources = found.sources.all_in_split(split)

    def discover_python(self, source: SourceSettings, run: RunPython, found: Discovery) -> None:
        """Sources that were written before there were fields may give any keys, so none of those is an error."""

        def make(example: PythonExample) -> Source:
            if isinstance(text := example.values.get("text"), bytes):  # As HDF5 gives it.
                example.values["text"] = text.decode(errors="surrogateescape")
            texts = [key for key in self.id_labels if isinstance(example.values.get(key), str)]
            if key := source.columns.target:
                if example.values.get(key) is None or isinstance(example.values[key], str | bytes):
                    raise BadFile(example.name, f"has no samples in {key!r}, which `columns.target` names; add them")
                example.values[SPOOLED_TARGET] = example.values.pop(key)
            own_keys = ("audio", "sample_rate", SPOOLED_TARGET, *texts)
            spooled = example.spooled(example.fields(own_keys, self.reserved_names, found.notes))
            return replace(spooled, labels={key: text for key in sorted(texts) if (text := tidy(spooled.labels[key]))})

        run(make)
        leave_out_mixed_fields(found)

    def advise_on_unread(self, files: list[Path], source: SourceSettings, found: Discovery) -> Unread | None:
        """Text beside audio that has none of its own was named by `discover`, with a warning."""
        if extension_of(files[0].name) in (".txt", ".lab", ".trn"):
            return Unread(IF_TRANSCRIPTS, warn=False)
        return super().advise_on_unread(files, source, found)

    def describe(self, source: Source) -> dict[str, Any]:
        if not isinstance(source, Utterance):
            return {}
        span = source.span
        facts: dict[str, Any] = {}
        if span.listed_seconds is None and (span.start or span.end is not None):
            unit = "_sample" if span.in_samples else ""
            facts = {f"start{unit}": span.start, f"end{unit}": span.end}
        facts["channel"] = span.channel
        if isinstance(source.cell, ParquetCell):
            facts |= {"row_group": source.cell.group, "row": source.cell.row}
        elif source.cell:
            facts["member"] = source.cell.name
        if target := source.target:
            facts["target"] = target.path
            if target.cell:
                facts["target"] = target.cell.column if isinstance(target.cell, ParquetCell) else target.cell.name
        return {name: value for name, value in facts.items() if value is not None}

    def finish_source(self, source: SourceSettings, found: Discovery, transforms: Transforms) -> None:
        found.reject_duplicates()  # Lists often repeat an utterance, and a source's digest counts it once.

    def quick_digest(self, source: SourceSettings) -> str | None:
        return packs_digest(source)

    def unify_sources(self, found: Discovery) -> None:
        found.require_label("text", "has no transcript, unlike other examples; add one, or leave it out")
        if any(map(has_target, found.sources)):
            found.keep(has_target, "has no target, unlike other examples; add one, or leave it out")
        if 0 < found.sources.has_label("speaker").sum() < len(found.sources):
            for each in found.take_sources():
                found.sources.append(each if "speaker" in each.labels else each.with_labels(speaker=""))

    def split(self, sources: SourceTable, rules: Splits | None, earlier: Cuts) -> tuple[SourceTable, Cuts]:
        sources, cuts = super().split(sources, rules, earlier)
        return with_speed_copies(sources, self._settings.speeds), cuts

    def read(self, source: Source) -> Any:
        return read_unit(source)

    def convert(self, source: Source, content: Any, transforms: Transforms) -> Converted:
        return convert(source, content, transforms, self._settings, self._mel)

    def listed_fields(self, source: Source) -> FieldValues:
        """Transforms that were written for a Python source before its keys were stored do not expect them."""
        return {} if isinstance(source, SpooledSource) else source.fields

    def fit(self, data: FitInput) -> Fit:
        stores_target = any(name.startswith(TARGET_PREFIX) for name in data.table.column_names)
        if stores_target or self._settings.changed(*NEWER_FEATURE_KEYS) or self._settings.vocabulary.ids == "keep":
            self.format_version = 2
        features_digest = digest([feature_keys(self.shard_settings), self.transforms.digests()])
        if data.earlier.get("features_digest") == features_digest:
            statistics = {key: data.earlier[key] for key in ("mean", "std")}
        else:
            mean = data.totals["sums"] / data.totals["frames"]
            variance = np.maximum(data.totals["squares"] / data.totals["frames"] - mean**2, SMALLEST_STD**2)
            statistics = {"mean": mean.tolist(), "std": np.sqrt(variance).tolist()}
        fit = fit_vocabulary(self._settings.vocabulary, data) if "text" in data.table.column_names else Fit()
        return replace(fit, fitted={"features_digest": features_digest, **statistics, **fit.fitted})
