"""Writes a run's model and tokenizer to a folder that `from_pretrained` loads."""

import argparse
import sys

from train import pretrained

import runner


def export(run, folder, adapter=False):
    params, state = runner.read_checkpoint(run, "net")
    tokenizer, net = pretrained(params["model"], params["lora"])
    net.load_state_dict(state)
    (net if adapter else net.merge_and_unload()).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN[@best|@last|@STEP]")
    parser.add_argument("folder")
    parser.add_argument("--adapter", action="store_true", help="write only the adapters, which then need peft")
    arguments = parser.parse_args()
    try:
        export(arguments.run, arguments.folder, arguments.adapter)
    except runner.ConfigError as error:
        sys.exit(str(error))
    print(f"Wrote {arguments.folder}.")
