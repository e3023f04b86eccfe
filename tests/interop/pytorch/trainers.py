"""Real training with the framework that the first argument names. Each rank prints its result.

The second argument is a folder for checkpoints.
"""

import os
import sys

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
FOLDER = sys.argv[2]


def fit(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in steps:
        torch.manual_seed(100 * step + RANK)
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def ddp():
    dist.init_process_group("gloo")
    return fit(torch.nn.parallel.DistributedDataParallel(make_model()), range(10))


def compiled_ddp():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(make_model())

    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(value):
        dist.all_reduce(value)
        return value * 2

    return total(torch.tensor([fit(torch.compile(model, backend="aot_eager"), range(4))])).item()


def fsdp():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    first, second = (fully_shard(make_model(), mesh=mesh) for _ in range(2))
    fit(first, range(5))
    checkpoint.save(first.state_dict(), checkpoint_id=FOLDER + "/blocking")
    saving = checkpoint.async_save(
        first.state_dict(), checkpoint_id=FOLDER + "/async", process_group=dist.new_group()
    )
    fit(first, range(5))
    saving.result()
    checkpoint.load(second.state_dict(), checkpoint_id=FOLDER + "/async")
    return fit(second, range(5, 10))


def hugging_face():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    rows = [(torch.arange(16) + start) % 64 for start in range(256)]
    config = GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64, n_positions=16)
    arguments = TrainingArguments(
        FOLDER,
        max_steps=10,
        save_steps=5,
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        dataloader_num_workers=1,
    )
    samples = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(GPT2LMHeadModel(config), arguments, train_dataset=samples).train().training_loss


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch, index):
            loss = self.model(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=FOLDER,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(64, 8), 4, num_workers=1))
    return trainer.callback_metrics["loss"].item()


torch.manual_seed(0)
result = globals()[sys.argv[1]]()
sys.stdout.write(f"\nresult {RANK} {result!r}\n")
dist.barrier()
# Without distrun's module, PyTorch can hang as it ends Gloo's threads, unless this is freed last.
if "DISTRUN_OBSERVER" not in os.environ:
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
dist.destroy_process_group()
backend = None
