"""nnU-Net's own storage, loader and transforms, set up as its preprocessor and its default trainer do.

Deep supervision is off, which spares it the downsampled label maps that feedline does not make either.
"""

import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from comparisons.definitions import Variants
from comparisons.inputs import HEAD_CLASSES, RECIPE_PATCH, RECIPE_PATCHES, Inputs


def store(examples: Iterable[dict[str, Any]], folder: Path, patch: Sequence[int]) -> None:
    """The values of feedline's examples, as nnU-Net's blosc2 files."""
    folder.mkdir()
    for example in examples:
        data = np.moveaxis(example["image"], 3, 0).astype(np.float32)
        seg = example["label"][None].astype(np.int16)
        locations = DefaultPreprocessor._sample_foreground_locations(seg, list(range(1, int(seg.max()) + 1)))
        blocks, chunks = comp_blosc2_params(data.shape, tuple(patch), data.itemsize)
        blocks_seg, chunks_seg = comp_blosc2_params(seg.shape, tuple(patch), seg.itemsize)
        name = str(folder / example["id"])
        nnUNetDatasetBlosc2.save_case(
            data, seg, {"class_locations": locations}, name, chunks, blocks, chunks_seg, blocks_seg
        )


def loader(folder: Path, patch: Sequence[int], rows: int, classes: int) -> Any:
    """`classes` counts the background too."""
    trainer = types.SimpleNamespace(
        configuration_manager=types.SimpleNamespace(patch_size=list(patch)), print_to_log_file=lambda *_: None
    )
    rotation, in_plane, larger, axes = nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size(trainer)
    transforms = nnUNetTrainer.get_training_transforms(list(patch), rotation, None, axes, in_plane)
    labels = LabelManager({"background": 0} | {str(value): value for value in range(1, classes)}, None)
    return nnUNetDataLoader(nnUNetDatasetBlosc2(str(folder)), rows, larger, patch, labels, 0.33, transforms=transforms)


def recipe(inputs: Inputs, resampled: bool = False, processes: int = 0) -> Variants:
    size = [RECIPE_PATCH] * 3
    examples = inputs.heads(resampled=resampled).prepare()
    folder = inputs.cached(f"nnunet-{resampled}", lambda path: store(examples, path, size))

    def start() -> Iterator[Any]:
        torch.set_num_threads(1)
        batches = loader(folder, size, RECIPE_PATCHES, HEAD_CLASSES)
        if processes:
            batches = NonDetMultiThreadedAugmenter(batches, None, processes, num_cached=6, wait_time=0.002)
        try:
            while True:
                batch = next(batches)
                yield {"image": batch["data"], "label": batch["target"][:, 0]}
        finally:
            if processes:
                batches._finish()

    return {"": start}
