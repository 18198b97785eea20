"""Cuts a text into Parquet shards, with a paragraph in each row. The last twentieth is held out."""

import argparse
import re
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

WHERE = "Download data/tinyshakespeare/input.txt from github.com/karpathy/char-rnn."
LONGEST = 200  # characters. A longer paragraph is cut between its lines.


def passages(text):
    for paragraph in re.split(r"\n\s*\n", text.strip()):
        passage, *lines = paragraph.split("\n")
        for line in lines:
            if len(passage) + len(line) < LONGEST:
                passage += f"\n{line}"
            else:
                yield passage
                passage = line
        yield passage


def prepare(file, folder, rows=500):
    try:
        texts = list(passages(file.read_text("utf-8-sig")))
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {file} as UTF-8 text: {error}. {WHERE}")
    if len(texts) < 20:
        sys.exit(f"{file} has {len(texts)} passages, too few to hold out a twentieth.")
    if any(folder.glob("*.parquet")):
        sys.exit(f"{folder} has Parquet files already, which would mix with the new ones. Choose an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    cut = len(texts) * 19 // 20
    for split, part in {"train": texts[:cut], "val": texts[cut:]}.items():
        for number, start in enumerate(range(0, len(part), rows)):
            pq.write_table(pa.table({"text": part[start : start + rows]}), folder / f"{split}-{number:05d}.parquet")
    print(f"Wrote {cut} passages for training and {len(texts) - cut} for validation to {folder}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    prepare(arguments.text, arguments.folder)
