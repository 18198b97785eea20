"""The raw experiment, made to leave behind all that it can, and to note what it finds when it starts."""

import gc
import multiprocessing
import os
import subprocess
import threading
import time

import kit
import psutil
import raw
import torch

CALLS = []


def main(run, cfg):
    CALLS.append(run.dir.name)
    me = psutil.Process()
    found = {
        "calls": len(CALLS),
        "variable": os.environ.get("LEFT_BEHIND"),
        "matmul": [
            torch.get_float32_matmul_precision(),
            torch.backends.mkldnn.enabled,
            torch.backends.cudnn.allow_tf32,
        ],
        "attention": torch.backends.cuda.math_sdp_enabled(),
        "dtype": str(torch.get_default_dtype()),
        "threads": torch.get_num_threads(),
        "grad": torch.is_grad_enabled(),
        "children": len(me.children(recursive=True)),  # its watchdog
        "delay": cfg.delay,
    }
    kit.note("found", [found, me.pid, me.memory_info().rss, gc.isenabled()])
    multiprocessing.set_start_method("fork")
    if cfg.once == "thread":
        threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
    elif cfg.once:
        torch.set_num_interop_threads(1)
    subprocess.Popen(["sleep", "600"])
    hoard = [torch.ones(25_000_000)]
    hoard.append(hoard)
    run.on_change(lambda: hoard)
    try:
        raw.main(run, cfg)
    finally:
        os.environ["LEFT_BEHIND"] = "1"
        torch.set_float32_matmul_precision("medium")
        torch.backends.mkldnn.enabled = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.enable_math_sdp(False)
        torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2)
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(3)
        torch.set_grad_enabled(False)
        gc.disable()
