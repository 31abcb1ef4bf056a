"""Train the demo checkpoint from scratch: python -m training.train_demo --out DIR"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from training import export, text_stage, transformer_stage, vae_stage


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training.train_demo", description="Train the demo checkpoint.")
    parser.add_argument("--out", type=Path, required=True, help="folder for the finished checkpoint")
    parser.add_argument("--work", type=Path, help="folder for progress, from which a run resumes (default: OUT-work)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1, help="other counts round differently (default: 1)")
    args = parser.parse_args()
    if args.seed < 0 or args.threads < 1:
        parser.error("--seed must be at least 0 and --threads at least 1")
    work = args.work or Path(f"{args.out.resolve()}-work")
    work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)

    vae = vae_stage.train(work, args.seed)
    tokenizer, text_encoder = text_stage.train(work, args.seed)
    transformer = transformer_stage.train(work, args.seed)
    export.save(args.out, tokenizer, text_encoder, vae, transformer)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
