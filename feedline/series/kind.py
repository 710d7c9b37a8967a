"""Time series as a `Kind`."""

from feedline.config.source import SourceSettings
from feedline.kind import Kind
from feedline.preprocess.sources.file_list import FileList
from feedline.series import config
from feedline.utils.lazy import imported


class SeriesKind(Kind):
    name = "series"
    preprocess_settings = config.SeriesPreprocessSettings
    pipeline_settings = config.SeriesPipelineSettings
    pipeline_options = ("normalize: corpus", "normalize: minmax", "normalize: series")
    identifying_keys = ("pipeline.window",)
    fold_by = "series"  # Each part of a series that was cut by time is an example.
    readable_files = imported("feedline.preprocess.series.files:WHAT_IS_READ")

    preprocessor = imported("feedline.preprocess.series.preprocessor:SeriesPreprocessor")
    collator = imported("feedline.series.collator:make_collator")
    read_example = imported("feedline.series.stored:read_example")
    describe = imported("feedline.series.stored:describe")
    prepare_mixture = imported("feedline.series.stored:prepare_mixture")
    preview = imported("feedline.series.preview:draw_window")

    def recognizes(self, source: SourceSettings, files: FileList) -> bool:
        from feedline.preprocess.series.files import has_rows_of_numbers, is_table

        return (source.root.is_file() and has_rows_of_numbers(source.root)) or any(map(is_table, files))


KIND = SeriesKind()
