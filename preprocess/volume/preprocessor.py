"""Volumes as a `Preprocessor`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from feedline.config.source import SourceSettings
from feedline.config.splits import TRAIN
from feedline.errors import BadFile, ConfigError, DataError
from feedline.preprocess.preprocessor import Converted, Fit, FitInput, Preprocessor, ReadAll
from feedline.preprocess.sources.discovery import CHECK, Discovery, Unread
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.python_source import RunPython
from feedline.preprocess.sources.source import Source, digest
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.transforms import Transforms
from feedline.preprocess.volume.cases import VolumeSource, add_cases, complete_cases, with_folder_splits
from feedline.preprocess.volume.discover import find_cases
from feedline.preprocess.volume.files import DECLARED_LANDMARK_SUFFIXES, LANDMARK_SUFFIXES, is_image, suffix_of
from feedline.preprocess.volume.label_values import (
    label_values,
    note_changes,
    note_label_values,
    renumbering_note,
    shared_ignore_label,
)
from feedline.preprocess.volume.layouts import bids, decathlon
from feedline.preprocess.volume.layouts.folder import holds_points
from feedline.preprocess.volume.layouts.table import has_images, is_table
from feedline.preprocess.volume.python_cases import is_field_value, python_case
from feedline.preprocess.volume.scan import Scan
from feedline.preprocess.volume.statistics import fit_foreground, fit_statistics
from feedline.store.index import SUMMARY_PREFIX
from feedline.store.manifest import Manifest
from feedline.volume.config import VolumePreprocessSettings

_MUCH_LARGER = 3
_WORTH_COMPRESSING = 1_000_000


class VolumePreprocessor(Preprocessor):
    kind = "volume"
    id_labels = ("subject",)
    transform_keys = ("image", "affine", "label", "target", "landmarks")
    own_names = ("image", "affine", "source_affine", "source_shape", "source_has_position", "ignore_label", "landmarks")
    summary_names = ("source_shape", "minimum", "class_counts", "foreground_values")

    def __init__(self, settings: VolumePreprocessSettings) -> None:
        super().__init__(settings)
        self._given = settings
        self._settings = settings.volume
        self.surveys = settings.volume.spacing == "median"
        self.shard_settings = settings.volume.model_dump(exclude_defaults=True)
        self._names_splits = bool(settings.splits and settings.splits.patterns)
        self._label_values: dict[str, int] = {}
        self._ignore_label: int | None = None

    def discover(self, source: SourceSettings, files: FileList, found: Discovery) -> None:
        cases = find_cases(source, list(files), found)
        if not (self._names_splits or source.split or found.layout == "lists" or any(case.split for case in cases)):
            cases = with_folder_splits(cases, folder_of(source))
        add_cases(found, cases, source.landmark_space)
        note_label_values(cases, found)
        if self._settings.ignore_label is None and not any(case.ignore_label for case in cases):
            decathlon.note_unused_ignore_label(source, found)

    def discover_python(self, source: SourceSettings, run: RunPython, found: Discovery) -> None:
        run(lambda example: python_case(example, self.reserved_names, source.landmark_space))
        found.sources = SourceTable(complete_cases(_cases(found), found))

    def advise_on_unread(self, files: list[Path], source: SourceSettings, found: Discovery) -> Unread | None:
        path = files[0]
        suffix = suffix_of(path)
        if is_image(path):
            key = "a further pattern in" if source.patterns("images") else "patterns in"
            return Unread(f"they are in no example; {key} `preprocess.source.images` or `labels` would use them", True)
        with contextlib.suppress(BadFile):
            if is_table(path) and has_images(path):
                return Unread("a table of volumes is read if it is itself `preprocess.source.path`", True)
        if suffix in DECLARED_LANDMARK_SUFFIXES or (suffix in LANDMARK_SUFFIXES and holds_points(path)):
            advice = "they hold points; a pattern in `preprocess.source.landmarks` would use them"
            return Unread(advice, source.landmarks is None)
        if is_table(path):
            advice = "to use its columns, add an `image` column of paths, and give it as `preprocess.source.path`"
            return Unread(advice, False)
        return super().advise_on_unread(files, source, found)

    def finish_source(self, source: SourceSettings, found: Discovery, transforms: Transforms) -> None:
        sources = _cases(found)
        if found.layout == "bids":
            # An id already tells its subject, so this comes after the digests, and makes no dataset stale.
            found.sources = SourceTable(
                case if "subject" in case.labels else case.with_fields({"subject": bids.subject_of(case)})
                for case in sources
            )
        if self._settings.centroids and sources and not any(each.has_label_map for each in sources):
            raise ConfigError(
                f"`preprocess.volume.centroids` needs label maps, and {source} has none. "
                "Put them in labels/ beside images/, or name them with `preprocess.source.labels`."
            )

    def unify_sources(self, found: Discovery) -> None:
        found.require_label("subject", "has no subject, unlike other volumes; fill it in")
        cases = _cases(found)
        _refuse_field_beside(cases, "label", "label map", lambda case: case.has_label_map)
        _refuse_field_beside(cases, "target", "target volume", lambda case: bool(case.targets))
        new_values = self._settings.label_map
        self._label_values = {name: new_values.get(value, value) for name, value in label_values(cases).items()}
        self._ignore_label = shared_ignore_label(cases, self._settings, found)
        if any(case.targets for case in cases):
            self.shard_settings["has_targets"] = True

    def survey(self, sources: SourceTable, earlier: Manifest | None, read_all: ReadAll) -> None:
        from feedline.preprocess.volume.median_spacing import GridReader, median_spacing

        spacing = earlier.fitted.get("median_spacing") if earlier and self._has_same_axes(earlier) else None
        if spacing is None:
            train = sources.take(np.flatnonzero(sources.is_in_split(TRAIN))) or sources
            grids = [example.arrays["grid"] for example in read_all(GridReader(self._given), train)]
            if train and not grids:
                raise DataError(
                    f"`preprocess.volume.spacing: median` needs the train split, and none of its volumes, such as "
                    f"{train[0].path}, can be read. Give the spacing in mm to see why each is rejected."
                )
            spacing = median_spacing(np.array(grids)) if grids else [1, 1, 1]
        self.set_state({"spacing": spacing})

    def get_state(self) -> dict[str, Any]:
        settled = ("has_targets", "spacing") if self.surveys else ("has_targets",)
        return {key: self.shard_settings[key] for key in settled if key in self.shard_settings}

    def set_state(self, state: dict[str, Any]) -> None:
        self.shard_settings |= state
        if "spacing" in state:
            self._settings = self._settings.model_copy(update={"spacing": tuple(state["spacing"])})

    def _has_same_axes(self, earlier: Manifest) -> bool:
        keys = ("orientation", "nifti_spacing")
        return all(earlier.settings["volume"].get(key) == getattr(self._settings, key) for key in keys)

    def describe(self, source: Source) -> dict[str, Any]:
        case = cast(VolumeSource, source)
        facts = {
            "images": [str(image.path) for image in case.images],
            "label": str(case.label.path) if case.label else [str(mask.image.path) for mask in case.masks],
            "target": [str(image.path) for image in case.targets],
            "landmarks": case.landmarks and case.landmarks.path,
        }
        return {key: value for key, value in facts.items() if value}

    def read(self, source: Source) -> Scan:
        from feedline.preprocess.volume.convert import read_image  # Spares discovery the import of nibabel.

        return read_image(cast(VolumeSource, source))

    def convert(self, source: Source, content: Scan, transforms: Transforms) -> Converted:
        from feedline.preprocess.volume.convert import convert

        has_targets = "has_targets" in self.shard_settings
        return convert(cast(VolumeSource, source), content, self._settings, transforms, has_targets=has_targets)

    @classmethod
    def is_field(cls, key: str, value: Any) -> bool:
        return is_field_value(key, value) or super().is_field(key, value)

    def fit(self, data: FitInput) -> Fit:
        if self._settings.compress or "target_bytes" in data.table.column_names:
            self.format_version = 2
        # Compression changes no value, so turning it on keeps the statistics.
        shaping = {key: value for key, value in self.shard_settings.items() if key != "compress"}
        settings_digest = digest([shaping, self.transforms.digests()])
        earlier = data.earlier if data.earlier.get("settings_digest") == settings_digest else {}
        statistics = fit_statistics(data.totals) | earlier.get("statistics", {})
        fit = Fit({"settings_digest": settings_digest, "statistics": statistics})
        if foreground := fit_foreground(_foreground_summaries(data)) | earlier.get("foreground_statistics", {}):
            fit.fitted["foreground_statistics"] = foreground
        if self.surveys:
            spacing = self.shard_settings["spacing"]
            fit.fitted["median_spacing"] = spacing
            fit.notes[f"volumes at the median spacing of {' x '.join(f'{mm:.4g}' for mm in spacing)} mm"] = len(
                data.table
            )
        if self._ignore_label is not None:
            fit.fitted["ignore_label"] = self._ignore_label
        if self._label_values:
            fit.fitted["label_values"] = self._label_values
            fit.notes |= note_changes(data.earlier.get("label_values", {}), self._label_values)
        new_values = self._settings.label_map
        if absent := [str(old) for old, new in new_values.items() if renumbering_note(old, new) not in data.notes]:
            note = f"values in `preprocess.volume.label_map` that no label map has: {', '.join(absent)}"
            fit.notes[CHECK + note] = len(absent)
        return fit

    def advise_on_size(self, source_bytes: int, shard_bytes: int) -> str | None:
        if self._settings.compress or shard_bytes < max(_MUCH_LARGER * source_bytes, _WORTH_COMPRESSING):
            return None
        return (
            f"the shards are {shard_bytes / max(source_bytes, 1):.0f} times the size of the source; "
            "`preprocess.volume.compress: true` makes them smaller and changes no value"
        )


def _refuse_field_beside(
    cases: list[VolumeSource], key: str, what: str, has_it: Callable[[VolumeSource], bool]
) -> None:
    with_field = next((case for case in cases if case.fields.get(key) is not None), None)
    if with_field and (with_volume := next(filter(has_it, cases), None)):
        raise ConfigError(
            f"`{key}` is a field of {with_field.id!r} and the {what} of {with_volume.id!r}, and it cannot be both. "
            "Give the field another name, such as `diagnosis`."
        )


def _foreground_summaries(data: FitInput) -> list[NDArray[np.float64]]:
    """Of the train split. There are none if any of it was converted by a release that did not record them."""
    name = SUMMARY_PREFIX + "foreground_values"
    if name not in data.table.column_names or (column := data.table[name].filter(data.is_train)).null_count:
        return []
    return list(column.to_numpy())


def _cases(found: Discovery) -> list[VolumeSource]:
    return cast(list[VolumeSource], list(found.sources))
