"""Runs of PaddleFormers' Trainer, and the plain loop that they must equal."""

import functools

import numpy as np

import paddle_moe_dispatch as pmd
from support import formers_case as case
from support import paddle
from support.formers_case import state_of, tokens

dist = paddle.distributed
STEPS, BATCH, RATE, CLIP, EPSILON = 3, 8, 0.5, 0.05, 0.1


class Data(paddle.io.Dataset):
    def __len__(self):
        return 128

    def __getitem__(self, index):
        return {"input_ids": tokens(index)[0], "labels": tokens(index)[1]}


def trainer_for(model, folder, main_grad=False, **options):
    """AdamW's large epsilon makes the update follow the size of a gradient."""
    case.load()
    from paddleformers.trainer import Trainer, TrainingArguments

    arguments = {
        "output_dir": str(folder),
        "device": "cpu",
        "local_rank": dist.get_rank() if dist.get_world_size() > 1 else -1,
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "adam_epsilon": EPSILON,
        "max_grad_norm": CLIP,
        "weight_decay": 0.0,
        "amp_master_grad": False,
        "use_expert_parallel": dist.get_world_size() > 1,
        "sharding": "",
        "save_strategy": "no",
        "report_to": [],
    }
    trainer = Trainer(
        model=model,
        args=TrainingArguments(**arguments | options),
        train_dataset=Data(),
        data_collator=paddle.io.dataloader.collate.default_collate_fn,
    )
    if main_grad:  # the default, which its arguments allow only in half precision
        trainer.args.amp_master_grad, trainer.amp_dtype = True, "bfloat16"
    trainer.batches, step = [], trainer.training_step

    def noting_step(wrapped, inputs):
        trainer.batches.append({name: np.array(one) for name, one in inputs.items()})
        with case.runnable(model):
            return step(wrapped, inputs)

    trainer.training_step = noting_step
    return trainer


def train(model, folder, resume=None, **options):
    trainer = trainer_for(model, folder, **options)
    pmd.compat.patch_trainer(trainer)
    with paddle.utils.unique_name.guard():  # as in a new process
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def train_alone(model, trainer, clip):
    """A plain loop on one rank, over the batches that the Trainer gave to all ranks."""
    batches = [trainer.batches]
    if dist.get_world_size() > 1:
        dist.all_gather_object(batches := [], trainer.batches)
    trained = [one for one in model.parameters() if not one.stop_gradient]
    clip = paddle.nn.ClipGradByGlobalNorm(clip) if clip else None
    optimizer = paddle.optimizer.AdamW(
        RATE, epsilon=EPSILON, parameters=trained, weight_decay=0.0, grad_clip=clip
    )
    share = trainer.args.gradient_accumulation_steps
    for step in range(STEPS):
        parts = [one for own in batches for one in own[step * share : (step + 1) * share]]
        for part in parts:
            with case.runnable(model):
                out = model(**{name: paddle.to_tensor(one) for name, one in part.items()})
                (out if isinstance(out, paddle.Tensor) else out[0]).backward()
        for one in trained:
            if one.grad is None:
                (one * 0).sum().backward()
            with paddle.no_grad():
                one.grad.scale_(1 / len(parts))
        optimizer.step()
        optimizer.clear_grad()
    return model


def assert_one_ranks_update(place, model, whole, folder, label, **options):
    """`place` has this rank's `rank` in its expert group, and that group's `size`."""
    before = [state_of(one) for one in (model, whole)]
    trainer = train(model, folder, **options)
    train_alone(whole, trainer, trainer.args.max_grad_norm)
    found, expected = (
        {name: values - start[name] for name, values in state_of(one).items()}
        for one, start in zip((model, whole), before)
    )
    case.assert_same(found, case.own_part(place, expected, found), f"{label}'s update", 2e-4)
    return trainer


def resume(first, second, folder, form="flex_checkpoint", **options):
    """`second` goes on from `first`'s checkpoint. The states in which the two end."""
    with pmd.safe_gloo_groups():  # the Trainer loads no flex checkpoint without fleet
        start_fleet()
    forms = {"save_checkpoint_format": form, "load_checkpoint_format": form}
    train(first, folder, save_strategy="steps", save_steps=2, **forms)
    if dist.get_world_size() > 1:
        dist.barrier()
    resumed = train(case.fill(second, seed=1), folder, folder / "checkpoint-2", **forms, **options)
    assert len(resumed.batches) == STEPS - 2
    return state_of(first), state_of(second)


@functools.cache
def start_fleet():
    dist.fleet.init(is_collective=True)
