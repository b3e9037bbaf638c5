"""The sharded head in a plain DDP loop, on synthetic data. It needs only torch and partial_fc.

torchrun --standalone --nproc-per-node 2 examples/head_in_plain_loop.py
"""

import os

import torch
import torch.distributed as dist

import partial_fc

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")

backbone = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 32).to(device))
head = partial_fc.PartialFC(  # outside DDP: each rank has other rows
    num_classes=200,
    dim=32,
    loss=partial_fc.Loss(margin=partial_fc.AM(0.35), t=1.2, scale=16.0, t_ramp=100),
    sample_rate=0.5,
    device=device,
)
optimizers = [
    torch.optim.SGD(backbone.parameters(), lr=0.05, momentum=0.9),
    partial_fc.SGD(head, lr=0.05, momentum=0.9, weight_decay=5e-4),
]

identities = torch.randn(200, 64, generator=torch.Generator().manual_seed(0)).to(device)
torch.manual_seed(dist.get_rank())
for _ in range(150):
    labels = torch.randint(200, (32,), device=device)
    loss = head(backbone(identities[labels] + 0.1 * torch.randn(32, 64, device=device)), labels)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()

if dist.get_rank() == 0:
    print(f"accuracy {head.stats.accuracy:.2f}")
dist.destroy_process_group()
