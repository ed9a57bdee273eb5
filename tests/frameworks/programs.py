"""Small real models with dropout and shuffled data: `programs.py FRAMEWORK FOLDER PAUSE_STEP`.

The first run waits at that step until it is warned, so that the stop falls within the training.
With DEVICE=cuda, they train on one GPU.
"""

import os
import sys
import time
from importlib import import_module
from pathlib import Path

import torch

FRAMEWORK, FOLDER, PAUSE = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
GPUS = int(os.environ.get("MUSTER_GPUS", 1))
DEVICE = os.environ.get("DEVICE", "cpu")
steps = []


def reach(step):
    steps.append(step)
    if step == PAUSE and os.environ["MUSTER_RESTART_COUNT"] == "0":
        print("under way")
        while not Path(os.environ["MUSTER_NOTICE_JSON"]).exists():
            time.sleep(0.02)


def network():
    layers = torch.nn.Linear(4, 32), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    return torch.nn.Sequential(*layers)


def plain():
    from muster.training import checkpoint

    torch.distributed.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    rank, path = torch.distributed.get_rank(), FOLDER / "checkpoint.pt"
    model = torch.nn.parallel.DistributedDataParallel(network().to(DEVICE))
    optimizer, done = torch.optim.Adam(model.parameters()), 0
    if path.exists():
        done, weights, moments = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    def save():
        print(f"rank {rank} saves step {done}")
        if rank == 0:
            torch.save((done, model.state_dict(), optimizer.state_dict()), path)

    while done < 120:
        reach(done)
        torch.manual_seed(done * GPUS + rank)
        x = torch.randn(16, 4, device=DEVICE)
        optimizer.zero_grad()
        (model(x) - x.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        done += 1
        checkpoint(save)
    return model


def lightning():
    pl = import_module(FRAMEWORK.replace("lightning", "lightning.pytorch", FRAMEWORK[0] == "l"))

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def validation_step(self, x):
            return (self.network(x) - x.sin().sum(1, keepdim=True)).square().mean()

        def training_step(self, x):
            reach(self.global_step)
            return self.validation_step(x)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    data, model = torch.randn(160 * GPUS, 4), Model()
    workers = int(os.environ.get("WORKERS", 0))
    trainer = pl.Trainer(
        accelerator=DEVICE,
        devices=GPUS,
        max_epochs=8,
        accumulate_grad_batches=2,
        default_root_dir=FOLDER,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[import_module(f"muster.training.{FRAMEWORK}").MusterCallback()],
    )
    loader = torch.utils.data.DataLoader
    trainer.fit(model, loader(data, 8, shuffle=True, num_workers=workers), loader(data[:16], 8))
    return model


def transformers():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from muster.training.transformers import MusterCallback, last_checkpoint

    class Counting(Trainer):
        def training_step(self, *arguments):
            reach(self.state.global_step)
            return super().training_step(*arguments)

    size = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, bos_token_id=0, eos_token_id=0, **size))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (80 * GPUS, 8))]
    arguments = TrainingArguments(
        FOLDER,
        use_cpu=DEVICE == "cpu",
        ddp_backend="gloo" if GPUS > 1 else None,
        num_train_epochs=6,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        disable_tqdm=True,
    )
    trainer = Counting(model, arguments, train_dataset=data, callbacks=[MusterCallback()])
    trainer.train(resume_from_checkpoint=last_checkpoint(FOLDER))
    return model


FOLDER.mkdir(exist_ok=True)
torch.manual_seed(0)
if DEVICE == "cuda":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
trained = {"plain": plain, "transformers": transformers}.get(FRAMEWORK, lightning)()
if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
    weights = torch.cat([each.detach().flatten() for each in trained.parameters()])
    (FOLDER / "weights").write_bytes(weights.cpu().numpy().tobytes())
    assert DEVICE == "cpu" or torch.cuda.max_memory_allocated()
    (FOLDER / "first step").write_text(str(steps[0]))
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
