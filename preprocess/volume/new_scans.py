"""Makes a small dataset of new scans that is prepared and normalised just as another dataset is."""

import json
from pathlib import Path
from typing import Any

from feedline.config.load import load_config
from feedline.config.schema import Config
from feedline.errors import ConfigError, DataError, warn
from feedline.preprocess.job import Job
from feedline.preprocess.output.summary import first_rejections
from feedline.preprocess.sources.detection import recorded_settings
from feedline.preprocess.sources.discovery import Rejection
from feedline.preprocess.volume.geometry import orientation_of
from feedline.store.manifest import MANIFEST, REJECTED, Manifest
from feedline.store.reader import Store
from feedline.utils.formatting import counted, join_lines
from feedline.volume.stored import StoredVolumes

SPLIT = "test"
_SPACING_RATIO = 1.25

# They choose among a dataset's examples, or need its fields.
_SELECTING_KEYS = ("mix", "fields", "where", "balance", "fold", "shuffle_window")


def config_for_scans(config: Config, like: Manifest, source: Any, folder: Path) -> Config:
    """`config` with these scans as its source, and the settings that `like` was made with."""
    # Centroids need label maps, and nothing is gained by compressing.
    volume = like.settings["volume"] | {"centroids": [], "compress": None}
    volume["spacing"] = like.fitted.get("median_spacing", volume["spacing"])
    if recorded_settings(config.preprocess, like.kind)["transforms"] != like.settings.get("transforms", []):
        raise ConfigError(
            f"{config.dataset} was made with other `preprocess.transforms` than this config has, and new scans need "
            "the same. Use the config that made it."
        )
    preprocess = {"kind": "volume", "source": source, "volume": volume, "max_rejected": "0%"}
    settings = load_config({"dataset": folder, "preprocess": preprocess}).preprocess
    sources = [each.model_copy(update={"split": SPLIT}) for each in settings.source]
    settings = settings.model_copy(update={"source": sources, "transforms": config.preprocess.transforms})
    defaults = type(config.pipeline)()
    pipeline = config.pipeline.model_copy(update={key: getattr(defaults, key) for key in _SELECTING_KEYS})
    return config.model_copy(update={"dataset": folder, "preprocess": settings, "pipeline": pipeline})


def convert_scans(config: Config, like: Store, workers: int | None) -> None:
    """Build the dataset of `config_for_scans`, and give it the statistics of `like`."""
    folder = Path(str(config.dataset))
    try:
        summary = Job(config, workers=workers).run()
    except DataError:
        # The job's own message points to a list in this folder, which will be gone.
        lines = (folder / REJECTED).read_bytes().splitlines() if (folder / REJECTED).exists() else []
        if rejected := [Rejection(**json.loads(line)) for line in lines]:
            raise DataError(
                join_lines([f"{counted(len(rejected), 'scan')} cannot be read:", *first_rejections(rejected)])
            ) from None
        raise
    for message in summary.warnings():
        if "`preprocess.volume.label_map`" not in message:  # Such scans seldom have label maps.
            warn(message.replace(str(folder), "new scans"))
    manifest = summary.manifest.model_copy(update={"fitted": like.manifest.fitted})
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")

    _check_alike(StoredVolumes(Store(folder)), StoredVolumes(like))


def _check_alike(scans: StoredVolumes, trained_on: StoredVolumes) -> None:
    folder = trained_on.store.folder
    known = sorted(set(trained_on.shapes[:, 3].tolist()))
    orientations = set(_orientations(trained_on))
    finest = trained_on.spacings.min(axis=0) / _SPACING_RATIO
    coarsest = trained_on.spacings.max(axis=0) * _SPACING_RATIO
    for row, channels in enumerate(scans.shapes[:, 3].tolist()):
        if channels not in known:
            raise ConfigError(
                f"the scan {scans.id_of(row)!r} has {counted(channels, 'channel')}, and those of {folder} have "
                f"{' or '.join(map(str, known))}. Name each channel's file, as in "
                '{"path": FOLDER, "images": ["{id}_0000.nii.gz", "{id}_0001.nii.gz"]}.'
            )
    for row, (orientation, spacing) in enumerate(zip(_orientations(scans), scans.spacings, strict=True)):
        if orientation not in orientations:
            unlike = f"the orientation {orientation}"
        elif ((spacing < finest) | (spacing > coarsest)).any():
            unlike = f"voxels of {spacing.round(2).tolist()} mm"
        else:
            continue
        warn(
            f"the scan {scans.id_of(row)!r} has {unlike}, unlike all in {folder}, so a model may fail on it. "
            "Bring it to their grid, or train with `preprocess.volume.orientation` and `spacing`."
        )


def _orientations(volumes: StoredVolumes) -> list[str]:
    return [orientation_of(affine) for affine in volumes.store.index.ragged("affine_values").values.reshape(-1, 4, 4)]
