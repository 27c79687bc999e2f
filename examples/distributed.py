"""Data-parallel training that resumes from its checkpoint, on any number of processes.

torchrun --standalone --nproc-per-node 2 examples/distributed.py results/intents checkpoint.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from classifier import Classifier
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from pipeline import ShardLoader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    options = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    loader = ShardLoader(options.dataset, device=device)  # Rank and world size are torch.distributed's.
    model = DistributedDataParallel(Classifier.for_dataset(loader).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, device, weights_only=True).items():
            parts[name].load_state_dict(state)

    def save() -> None:
        if loader.rank == 0:  # The loader's state is the same on every rank.
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{options.checkpoint}.new")
            os.replace(f"{options.checkpoint}.new", options.checkpoint)

    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            # A filler batch's labels are -100, so it adds nothing. DDP divides the gradients by the world size.
            loss = cross_entropy(model(**batch.arguments_for(model)), batch.label, reduction="sum")
            optimizer.zero_grad()
            (loss * loader.world_size / batch.step_totals.examples).backward()
            optimizer.step()
            if step % options.save_every == 0:
                save()
        save()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
