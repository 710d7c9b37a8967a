"""A fifth kind of data, whole, in one file: point clouds in .xyz files, with a line of coordinates for each point."""

import numpy as np

from feedline.batch import ArraySpec, Collator
from feedline.config.pipeline import PipelineSettings
from feedline.config.schema import PreprocessSettings
from feedline.config.values import Section, setting
from feedline.errors import BadFile
from feedline.kind import Kind
from feedline.plan.order import AUGMENT, uniforms
from feedline.preprocess.preprocessor import Converted, Preprocessor
from feedline.preprocess.sources.discovery import size_and_time
from feedline.preprocess.sources.source import Source
from feedline.store.example import Example


class PointSettings(Section):
    centre: bool = setting(False, "Moves each cloud's mean to the origin.")


class PointPreprocessSettings(PreprocessSettings):
    points: PointSettings = setting(PointSettings(), "What is done to point clouds.")


class PointPipelineSettings(PipelineSettings):
    shift: float = setting(0, "In training, each cloud moves by up to this along each axis.")


class PointPreprocessor(Preprocessor):
    kind = "points"

    def __init__(self, settings):
        super().__init__(settings)
        self.shard_settings = settings.points.model_dump()

    def discover(self, source, files, found):
        for path in files:
            if path.suffix == ".xyz":
                name = path.relative_to(source.root).with_suffix("").as_posix()
                size, modified = size_and_time(path)
                found.sources.append(Source(name, str(path), size=size, modified=modified))

    def read(self, source):
        try:
            return np.loadtxt(source.path, np.float32, ndmin=2, usecols=(0, 1, 2))
        except ValueError:
            raise BadFile(source.path, "needs three numbers on each line; correct it") from None

    def convert(self, source, content, transforms):
        if self.shard_settings["centre"]:
            content = content - content.mean(axis=0)
        points = transforms({"id": source.id, "points": content})["points"]
        return Converted(Example(source.id, {**source.labels, "count": len(points)}, {"points": points}))


class PointCollator(Collator):
    def __init__(self, split):
        self.store = split.store
        self.counts = split.store.index.numbers("count")
        self.plan = split.plan(split.rows, self.counts[split.rows])
        self.shift = split.settings.shift if split.is_train else 0
        self.padded = {"points": "point_lengths"}
        self.specs = [
            {
                "points": ArraySpec((bucket.rows, bucket.edge, 3), np.dtype(np.float32)),
                "point_lengths": ArraySpec((bucket.rows,), np.dtype(np.int32)),
            }
            for bucket in self.plan.buckets
        ]

    def collate(self, indices, allocate, enter):
        enter("read")
        rows = indices.items
        points = allocate(self.specs[indices.bucket]["points"])
        points.fill(0)
        shifts = self.shift * (2 * uniforms((self.plan.order.seed, indices.epoch, AUGMENT, 0), rows, 3) - 1)
        for slot, row in enumerate(rows[rows >= 0].tolist()):
            points[slot, : self.counts[row]] = self.store.read("points", row) + shifts[slot]
        return {"points": points, "point_lengths": np.where(rows >= 0, self.counts[rows], 1).astype(np.int32)}


class PointKind(Kind):
    name = "points"
    preprocess_settings = PointPreprocessSettings
    pipeline_settings = PointPipelineSettings

    def find_data_file(self, files):
        return next((path for path in files if path.suffix == ".xyz"), None)

    def preprocessor(self, settings):
        return PointPreprocessor(settings)

    def collator(self, split):
        return PointCollator(split)

    def describe(self, store):
        return {"points": int(store.index.numbers("count").sum())}
