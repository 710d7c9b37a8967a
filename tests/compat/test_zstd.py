import ctypes

import zstandard

from feedline.compat.zstd import decoder_addresses


def test_the_addresses_are_those_of_zstandards_decoder():
    word = ctypes.c_int64
    create, decompress, free = (
        ctypes.CFUNCTYPE(word, *arguments)(address)
        for arguments, address in zip(
            [(), (word, ctypes.c_char_p, word, ctypes.c_char_p, word), (word,)], decoder_addresses(), strict=True
        )
    )
    frame, out, context = zstandard.compress(b"voxels" * 9), ctypes.create_string_buffer(60), create()
    assert (decompress(context, out, 60, frame, len(frame)), out.value) == (54, b"voxels" * 9)
    assert decompress(context, out, 53, frame, len(frame)) < 0
    assert free(context) == 0
