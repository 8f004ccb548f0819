"""The hooks' own costs, on a CPU core or on a GPU. Needs only torch, and Triton for a GPU."""

import argparse

import torch

from benchmarks import checksums, gpu_load, measures, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda:0")
    device = parser.parse_args().device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    torch.set_num_threads(1)
    with torch.no_grad():
        rows = [*steps.run(device), *checksums.run(device)]
        if device.type == "cuda":
            rows += gpu_load.run(device)
        measures.show(rows)


if __name__ == "__main__":
    main()
