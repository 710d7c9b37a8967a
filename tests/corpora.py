"""One tiny corpus, in each layout. A writer returns {id: (samples, text, speaker, split)}."""

import io
import json
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from tests.support import noise, write_audio


class Said(NamedTuple):
    name: str
    start: float
    end: float
    text: str
    speaker: str
    split: str

    @property
    def recording(self):
        return TALKS[self.talk]

    @property
    def talk(self):
        return self.name[0]

    @property
    def samples(self):
        return self.recording[round(self.start * 16000) : round(self.end * 16000)]

    def truth(self, speaker=True):
        return self.samples, self.text, self.speaker if speaker else None, self.split


TALKS = {"a": noise(32000, 1), "b": noise(16000, 2)}
SAID = [
    Said("a1", 0.25, 0.75, '"Well, he said', "ann", "train"),
    Said("a2", 0.7, 2, "naïve; 007", "bo", "train"),
    Said("b1", 0.1, 0.62, 'say "no"', "cy", "test"),
]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def append(path, line):
    write(path, (path.read_text() if path.exists() else "") + line + "\n")


def kaldi(root):
    for said in SAID:
        folder = root / "data" / said.split
        write_audio(root / f"wav/{said.talk}.wav", said.recording)
        write(folder / "wav.scp", f"{said.talk} wav/{said.talk}.wav\n")
        append(folder / "segments", f"{said.name} {said.talk} {said.start} {said.end}")
        append(folder / "text", f"{said.name} {said.text}")
        append(folder / "utt2spk", f"{said.name} {said.speaker}")
    write(root / "data/train/split2/1/wav.scp", "a wav/a.wav\n")
    return {said.name: said.truth() for said in SAID}


def common_voice(root):
    for name in ("train", "test", "validated", "dev"):
        append(root / f"en/{name}.tsv", "client_id\tpath\tsentence\tup_votes\tage")
    for said in SAID:
        write_audio(root / f"en/clips/{said.name}.flac", said.samples)
        for name in (said.split, "validated"):
            append(root / f"en/{name}.tsv", f"{said.speaker}\t{said.name}.flac\t{said.text}\t2\t")
    write_audio(root / "en/clips/unvalidated.flac")
    return {said.name: said.truth() for said in SAID}


def nemo(root):
    for said in SAID:
        path = write_audio(root / f"wav/{said.talk}.wav", said.recording)
        times = {"offset": said.start, "duration": round(said.end - said.start, 3)}
        record = {"audio_filepath": str(path), **times, "text": said.text, "speaker": said.speaker}
        append(root / f"{said.split}_manifest.json", json.dumps(record))
    return {f"wav/{_segment_id(said)}": said.truth() for said in SAID}


def tedlium(root):
    for said in SAID:
        write_audio(root / f"legacy/{said.split}/sph/{said.talk}.sph", said.recording, format="NIST")
        for stm in (root / f"legacy/{said.split}/stm/{said.talk}.stm", root / f"data/stm/{said.talk}.stm"):
            append(stm, ";; a comment")
            append(stm, f"{said.talk} 1 inter_segment_gap 0 0.1 <o,,unknown> ignore_time_segment_in_scoring")
            append(stm, f"{said.talk} 1 {said.speaker} {said.start} {said.end} <o,f0,male> {said.text}")
    return {_segment_id(said): said.truth() for said in SAID}


def vystadial(root):
    for said in SAID:
        write_audio(root / f"{said.split}/{said.name}.wav", said.samples)
        write(root / f"{said.split}/{said.name}.wav.trn", f"{said.text}\n")
    return {f"{said.split}/{said.name}": said.truth(speaker=False) for said in SAID}


def folder(root):
    for said in SAID:
        write_audio(root / f"{said.split}/{said.name}.flac", said.samples)
        write(root / f"{said.split}/{said.name}.txt", f"{said.text}\n")
    return {f"{said.split}/{said.name}": said.truth(speaker=False) for said in SAID}


def shtooka(root):
    append(root / "flac/index.tags.txt", "[GLOBAL]\nSWAC_LANG=eng\nSWAC_SPEAK_NAME=ann\n")
    for said in SAID:
        write_audio(root / f"flac/{said.name}.flac", said.samples)
        own = "" if said.speaker == "ann" else f"SWAC_SPEAK_NAME={said.speaker}\n"
        append(root / "flac/index.tags.txt", f"[{said.name}.flac]\nSWAC_TEXT={said.text}\n{own}")
    return {f"flac/{said.name}": (*said.truth()[:3], "train") for said in SAID}


def table(root):
    append(root / "list.csv", "id,path,start,end,transcript,speaker,split")
    for said in SAID:
        write_audio(root / f"wav/{said.talk}.wav", said.recording)
        text = '"' + said.text.replace('"', '""') + '"'
        cells = (said.name, f"wav/{said.talk}.wav", said.start, said.end, text, said.speaker, said.split)
        append(root / "list.csv", ",".join(map(str, cells)))
    return {said.name: said.truth() for said in SAID}


def embedded(root):
    (root / "data").mkdir(parents=True)
    for split in ("train", "test"):
        rows = [
            {
                "audio": {"bytes": flac_of(said.samples), "path": f"{said.name}.flac"},
                "sentence": said.text,
                "speaker_id": said.speaker,
            }
            for said in SAID
            if said.split == split
        ]
        pq.write_table(pa.Table.from_pylist(rows), root / f"data/{split}-00000-of-00001.parquet")
    return {said.name: said.truth() for said in SAID}


def flac_of(samples):
    soundfile.write(file := io.BytesIO(), samples, 16000, format="FLAC")
    return file.getvalue()


def _segment_id(said):
    return f"{said.talk}-{round(said.start * 100):07}-{round(said.end * 100):07}"


def contents(dataset):
    return {
        example["id"]: (
            (example["audio"] * 32768).tolist(),
            example.get("text"),
            example.get("speaker"),
            example["split"],
        )
        for example in dataset
    }


def expected(truth):
    return {name: (samples.tolist(), *rest) for name, (samples, *rest) in truth.items()}
