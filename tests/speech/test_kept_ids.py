"""`vocabulary.ids: keep`, and the warning without it."""

import json
import warnings

import numpy as np
import pytest

import feedline
from feedline.speech import Vocabulary
from tests.pretrained import WAV2VEC2, file_of
from tests.support import build, builder_for, needs, noise, pipeline_for, write_audio


def stored_with(tmp_path, *texts, **vocabulary):
    for number, text in enumerate(texts):
        write_audio(tmp_path / f"in/{number}.wav", noise(16000)).with_suffix(".txt").write_text(text)
    build(tmp_path / "in", tmp_path / "out", workers=0, speech={"vocabulary": vocabulary})
    (batch,) = pipeline_for(tmp_path / "out", shuffle=False, batch={"size": len(texts)})
    return builder_for(tmp_path / "out").vocabulary(), batch["tokens"].tolist()


def test_wav2vec2s_ids_are_its_tokenizers(tmp_path):
    path = file_of(WAV2VEC2, "vocab.json")
    tokenizer = needs("transformers").AutoTokenizer.from_pretrained(WAV2VEC2)
    with pytest.warns(feedline.FeedlineWarning, match=r"ids differ .* which was 1 and is 3; .*ids: keep"):
        assert stored_with(tmp_path, "HE SAT", file=path)[1] != [tokenizer("HE SAT").input_ids]
    with pytest.warns(feedline.FeedlineWarning, match="outside the vocabulary"):
        vocabulary, tokens = stored_with(tmp_path, "HE SAT", "IT'S 5", "A", file=path, ids="keep")
    assert tokens == tokenizer(["HE SAT", "IT'S 5", "A"], padding=True).input_ids
    assert (len(vocabulary), vocabulary.blank_id, vocabulary.pad_id) == (len(tokenizer), 0, 0)
    assert Vocabulary(**json.loads(json.dumps(vocabulary.to_dict()))).decode(tokens[0]) == "HE SAT"


@pytest.mark.parametrize(
    ("content", "settings", "specials", "expected"),
    [
        ('{"a": 0, "|": 1, "b": 2, "[UNK]": 3, "[PAD]": 4}', {}, (4, 4, 3), [[0, 1, 2], [2, 4, 4]]),
        ("<blk> 0\n<unk> 2\nb 7\na 5\n<space> 3", {}, (0, 0, 2), [[5, 3, 7], [7, 0, 0]]),
        ('[" ", "a", "b"]', {}, (3, 3, -1), [[1, 0, 2], [2, 3, 3]]),
        ("<s>\n<pad>\n|\na\nb", {"blank": "<s>"}, (1, 0, -1), [[3, 2, 4], [4, 1, 1]]),
    ],
    ids=["padding last", "gaps", "no blank", "named blank"],
)
def test_the_blank_and_the_padding_are_the_files_own(tmp_path, content, settings, specials, expected):
    (tmp_path / "tokens").write_text(content)
    vocabulary, tokens = stored_with(tmp_path, "a b", "b", file=tmp_path / "tokens", ids="keep", **settings)
    assert (vocabulary.pad_id, vocabulary.blank_id, vocabulary.unknown_id) == specials
    assert tokens == expected
    assert list(map(vocabulary.decode, tokens)) == ["a b", "b"]
    assert vocabulary.blank_id not in vocabulary.encode(f"a{vocabulary.tokens[vocabulary.blank_id]}?")


def test_a_transform_keeps_the_padding_and_a_mixture_that_changes_ids_says_so(tmp_path):
    for name, ids in {"kept": "keep", "own": "renumber"}.items():
        stored_with(tmp_path / name, "ab", "b", tokens=["a", "b", "<pad>"], ids=ids)
    (batch,) = pipeline_for(
        tmp_path / "kept/out", transforms=[lambda example: example], shuffle=False, batch={"size": 3}
    )
    assert batch["tokens"].tolist() == [[0, 1], [1, 2], [2, 2]]
    with pytest.warns(feedline.FeedlineWarning, match="keeps a model's token ids"):
        feedline.DatasetBuilder(
            {"dataset": tmp_path / "own/out", "pipeline": {"mix": [tmp_path / "own/out", tmp_path / "kept/out"]}}
        ).pipeline()


def test_a_sentencepiece_models_ids_are_kept_or_their_change_is_named(tmp_path):
    sentencepiece = needs("sentencepiece")
    texts = ["the cat sat", "a hat that sat", "cats chat"]
    options = {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1, "eos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=tmp_path / "m", vocab_size=12, minloglevel=2, **options
    )
    model = sentencepiece.SentencePieceProcessor(str(tmp_path / "m.model"))
    with pytest.warns(feedline.FeedlineWarning, match="ids differ"):
        stored_with(tmp_path, texts[0], sentencepiece=str(tmp_path / "m.model"))
    vocabulary, tokens = stored_with(tmp_path, texts[0], sentencepiece=str(tmp_path / "m.model"), ids="keep")
    assert (tokens, vocabulary.blank_id) == ([model.encode(texts[0])], 0)
    assert vocabulary.encode("the z").tolist() == model.encode("the z")
    assert vocabulary.decode(tokens[0]) == texts[0]


@pytest.mark.parametrize(("content", "ids"), [("a 0\nb 1", "renumber"), ("<pad>\n<blank>\n<unk>\na\nb", None)])
def test_ids_that_are_meant_to_change_or_do_not_draw_no_warning(tmp_path, content, ids):
    (tmp_path / "tokens").write_text(content)
    with warnings.catch_warnings(action="error", category=feedline.FeedlineWarning):
        assert stored_with(tmp_path, "ab", file=tmp_path / "tokens", ids=ids)[1] == [[3, 4]]


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        ('{"a": 1, "b": 1}', {}, "gives both 'a' and 'b' the id 1"),
        ('{"a": 1e12}', {}, "whole numbers from 0"),
        ("a\nb", {"blank": "_"}, "`blank` is '_', which is not among"),
        ("a", {"file": None}, "needs ids to keep"),
        ("a", {"ids": None, "pad": "a"}, "add `ids: keep`"),
    ],
)
def test_ids_that_cannot_be_kept_are_explained(tmp_path, content, settings, cause):
    (tmp_path / "tokens").write_text(content)
    with pytest.raises(feedline.ConfigError, match=cause):
        stored_with(tmp_path, "a", **{"file": tmp_path / "tokens", "ids": "keep"} | settings)


@pytest.mark.slow
def test_the_reference_model_takes_the_kept_blank(tmp_path):
    needs("tensorflow")
    torch = needs("torch")
    from feedline.models import SpeechRNN

    vocabulary, _ = stored_with(tmp_path, "ab", "b", tokens=["a", "b", "<pad>"], ids="keep")
    (batch,) = pipeline_for(tmp_path / "out", batch={"size": 2})
    model = SpeechRNN(len(vocabulary), units=4, depth=1, blank_id=vocabulary.blank_id)
    output = model(batch)
    log_probabilities = torch.tensor(np.asarray(output["logits"])).log_softmax(-1).transpose(0, 1)
    rest = (torch.tensor(batch[key]) for key in ("tokens", "feature_lengths", "token_lengths"))
    expected = torch.nn.functional.ctc_loss(log_probabilities, *rest, blank=2, reduction="sum") / 2
    assert float(model.compute_loss(batch, None, output)) == pytest.approx(float(expected), rel=1e-4)
