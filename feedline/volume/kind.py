"""Medical volumes as a `Kind`."""

from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.kind import Kind
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.speech.files import AUDIO_SUFFIXES, is_audio
from feedline.preprocess.volume.files import DICOM_SUFFIXES, VOLUME_SUFFIXES, is_dicom, is_volume
from feedline.utils.lazy import imported
from feedline.volume import config
from feedline.volume.augment.settings import VolumeAugmentStep


class VolumeKind(Kind):
    name = "volume"
    preprocess_settings = config.VolumePreprocessSettings
    pipeline_settings = config.VolumePipelineSettings
    augment_step = VolumeAugmentStep
    pipeline_options = (
        "normalize: corpus",
        "normalize: ct",
        "dtype: float16",
        "dtype: uint8",
        "dtype: int16",
        "dtype: uint16",
    )
    identifying_keys = (
        "preprocess.source.images",
        "preprocess.source.labels",
        "preprocess.source.target",
        "preprocess.source.landmarks",
        "preprocess.source.landmark_space",
    )
    readable_files = imported("feedline.preprocess.volume.discover:WHAT_IS_READ")
    layouts = imported("feedline.preprocess.volume.discover:LAYOUTS")
    suffixes = (*VOLUME_SUFFIXES, *DICOM_SUFFIXES)
    self_contained_suffixes = (".nii", ".nii.gz", ".nii.bz2", ".mgz", ".mgh", ".mgh.gz")

    preprocessor = imported("feedline.preprocess.volume.preprocessor:VolumePreprocessor")
    collator = imported("feedline.volume.collator:VolumeCollator")
    graph_decoder = imported("feedline.volume.graph:VolumeGraphDecoder")
    read_example = imported("feedline.volume.stored:read_example")
    describe = imported("feedline.volume.stored:describe")
    prepare_mixture = imported("feedline.volume.stored:check_mixture")
    preview = imported("feedline.volume.preview:draw_slices")

    def find_data_file(self, files: FileList) -> Path | None:
        from feedline.preprocess.series.files import is_flat_array

        # Speech corpora often keep features or embeddings in .npy files.
        has_audio = any(map(is_audio, files.with_endings(*AUDIO_SUFFIXES)))
        candidates = (path for path in files.with_endings(*VOLUME_SUFFIXES) if not has_audio or path.suffix != ".npy")
        return next((path for path in candidates if is_volume(path) and not is_flat_array(path)), None)

    def recognizes(self, source: SourceSettings, files: FileList) -> bool:
        from feedline.preprocess.series.files import has_rows_of_numbers
        from feedline.preprocess.volume.discover import names_volumes

        if not source.root.is_file():
            return any(map(is_dicom, files))
        return not has_rows_of_numbers(source.root) and (any(map(is_dicom, files)) or names_volumes(source.root))


KIND = VolumeKind()
