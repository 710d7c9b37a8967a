"""The command on scripts with loops of their own, and on trainers. Long sleeps stand in for the work."""

import json
import os
import re
import textwrap

import pytest

from tests.support import ROOT, cli, needs

pytestmark = pytest.mark.slow

# No check is skipped for lack of time, and each timing is as short as it can be.
QUICKLY = """
from feedline.doctor import measurements, trials
measurements._ALLOWED_SECONDS = 1000
measurements._ROUND_SECONDS = trials._SECONDS = 0.1
measurements._ROUNDS = 1
trials._STEPS = 12
# A stall during one of the timings must not decide which changes are tried.
from feedline.doctor.checks import input_fixes
best = input_fixes.best
input_fixes.best = lambda measured, sequential: best(measured, sequential=True)
"""

TORCH = """
import os, time, torch
from torch import save
from torch.utils.data import DataLoader
torch.set_num_threads(1)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

class Rows(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        row = torch.ones(4)
        time.sleep(self.seconds)  # read
        return {"x": row}
"""


class Diagnosed(dict):
    def line(self, mark):
        """The line of the script that ends in that comment, as `where` gives it."""
        (number,) = [n for n, text in enumerate(self.script.read_text().splitlines(), 1) if text.endswith(f"# {mark}")]
        return f"{self.script}:{number}"

    def finding(self, code):
        found = [each for each in self["findings"] if each["code"] == code]
        assert found, json.dumps(self, indent=1)
        return found[0]


@pytest.fixture
def doctor(tmp_path):
    """Runs a script in a folder that holds an earlier run's checkpoint, and checks that no file there has changed."""
    (tmp_path / "sitecustomize.py").write_text(QUICKLY)
    (folder := tmp_path / "run").mkdir()
    (folder / "checkpoint").write_text("earlier")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}

    def run(*parts, options=(), status=0):
        (script := tmp_path / "train.py").write_text("".join(map(textwrap.dedent, parts)))
        result = cli("doctor", "--json", *options, script, cwd=folder, env=environment, status=status)
        assert {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()} == {
            "checkpoint": "earlier"
        }
        if status:
            return result.stderr
        found = Diagnosed(json.loads(result.stdout))
        found.script = script
        if not os.environ.get("CI") and "py-spy could not" in str(found["not_made"]):
            pytest.skip("py-spy may not read other processes here")
        assert not any("it failed" in reason for reason in found["not_made"].values()), found
        assert sum(part["fraction"] for part in found["breakdown"]) == pytest.approx(1)
        return found

    return run


def test_a_torch_loop_that_saves_in_every_step_and_has_too_few_steps(doctor):
    needs("accelerate")
    needs("h5py")
    source = """
        import accelerate, concurrent.futures, h5py, numpy, pathlib, pickle, shutil, safetensors.torch, threading
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(print).result()
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
        def main():
            loader = DataLoader(Rows(999, 0.04), 2, num_workers=1)  # loader
            for step, batch in enumerate(loader):  # loop
                if step:
                    save(step, "checkpoint")
                batch = {key: value.float() for key, value in batch.items()}
                optimizer.zero_grad()
                loss = model(batch["x"]).sum()
                loss.backward()
                save(step, "checkpoint")
                optimizer.step()
                schedule.step()
                print(loss.item())  # item
                save(model.state_dict(), "checkpoint")  # save
                safetensors.torch.save_file(model.state_dict(), "checkpoint")
                numpy.save("weights", numpy.ones(3))
                with open("new", "wb") as file:
                    pickle.dump(step, file)
                os.replace("new", "checkpoint")
                shutil.copyfile(__file__, "checkpoint")
                os.remove("checkpoint")
                accelerate.utils.save(model.state_dict(), "checkpoint", safe_serialization=True)
                h5py.File("checkpoint", "w").close()
                threading.Thread(target=save, args=(step, "checkpoint")).start()
                pool.submit(pathlib.Path("checkpoint").write_text, "later").result()
                with open("checkpoint", "r+") as file:
                    file.write(file.read()[0])
                    os.fsync(file.fileno())
                if step == 4:
                    break
                os.path.getsize("weights.npy")
        try:
            main()
        finally:
            save(model.state_dict(), "checkpoint")
    """
    found = doctor(TORCH, source)
    slow = found.finding("input-bound")
    assert (found["loop"], slow["where"]) == (found.line("loop"), found.line("read"))
    assert "of the workers' time goes on `time.sleep(self.seconds)`" in slow["evidence"]
    assert re.search(rf"DataLoader at {re.escape(found.line('loader'))} num_workers=\d", slow["fix"])
    assert slow["gain_measured"]
    assert slow["gain"] in [trial["gain"] for trial in found["trials"]]
    assert [(each["code"], each["where"]) for each in found["gpu_findings"]] == [("read-back", found.line("item"))]
    assert found.line("save") in found["not_made"]["saving"]


def test_workers_that_start_in_every_epoch_and_a_slow_line(doctor):
    needs("torch")
    source = """
        loader = DataLoader(Rows(4, 0), num_workers=1, worker_init_fn=lambda number: time.sleep(0.8))  # loader
        def report():
            time.sleep(0.04)  # report
        for epoch in range(3):
            for batch in loader:
                model(batch["x"]).sum().backward()
                optimizer.step()
                report()
    """
    found = doctor(TORCH, source)
    restarts = found.finding("worker-restarts")
    assert (restarts["where"], restarts["gain_measured"]) == (found.line("loader"), True)
    assert found["findings"][0] is restarts
    assert (found.finding("slow-line")["where"], found.finding("slow-line")["gain_measured"]) == (
        found.line("report"),
        False,
    )
    assert found["breakdown"][0]["name"] == f"report ({found.line('report').rpartition('/')[2]})"


def test_lightning(doctor):
    needs("lightning")
    source = """
        import lightning
        def collate(rows):
            time.sleep(0.08)  # collate
            return torch.stack([row["x"] for row in rows])
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = model
            def training_step(self, batch, number):
                self.log("loss", loss := self.layer(batch).sum())
                return loss
            def configure_optimizers(self):
                return optimizer
        saver = lightning.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=1)
        trainer = lightning.Trainer(max_steps=3, callbacks=[saver], accumulate_grad_batches=2, log_every_n_steps=1)
        trainer.fit(Module(), DataLoader(Rows(999, 0), 2, collate_fn=collate))  # fit
    """
    found = doctor(TORCH, source)
    assert (found["loop"], found.finding("input-bound")["where"]) == (found.line("fit"), found.line("collate"))
    assert {"layer (Linear)", "optimizer"} <= {part["name"] for part in found["breakdown"]}


def test_hugging_faces_trainer(doctor):
    needs("transformers")
    source = """
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = model
            def forward(self, x):
                return {"loss": self.layer(x).sum()}
        settings = TrainingArguments(
            ".", per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=3, save_steps=1
        )
        trainer = Trainer(Model(), settings, train_dataset=Rows(999, 0.04))
        trainer.train()
        trainer.save_model(".")
    """
    slow = (found := doctor(TORCH, source)).finding("input-bound")
    assert (slow["where"], slow["gain_measured"]) == (found.line("read"), True)
    assert "TrainingArguments dataloader_num_workers=" in slow["fix"]
    assert found["input_seconds"] >= 2 * 0.04


TENSORFLOW = """
import time, tensorflow as tf
weight = tf.Variable(tf.ones((4, 1)))
def slowly(x):
    time.sleep(0.04)
    return x
"""


def test_a_tensorflow_loop_over_a_slow_stage_before_a_shuffle(doctor):
    needs("tensorflow")
    source = """
        rows = tf.data.Dataset.from_tensor_slices(tf.ones((16, 4)))
        rows = rows.map(lambda x: tf.ensure_shape(tf.numpy_function(slowly, [x], x.dtype), [4]))  # slow
        rows = rows.map(lambda x: 2 * x).shuffle(16).batch(2)
        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.strings.to_number(tf.strings.as_string(x)) @ weight)
            weight.assign_sub(0.001 * tape.gradient(loss, weight))
        step(tf.ones((2, 4)))
        for epoch in range(2):
            for x in rows:
                step(x)
                tf.train.Checkpoint(weight=weight).save("checkpoint")
    """
    slow = (found := doctor(TENSORFLOW, source)).finding("input-bound")
    assert (slow["where"], slow["gain_measured"]) == (found.line("slow"), True)
    assert "The slow stage is `map`" in slow["evidence"]
    assert f"{found.line('slow')} and the map at" in slow["fix"]
    assert "AsString of float32 has no GPU kernel" in found["gpu_findings"][0]["evidence"]


def test_a_tape_in_the_loop_itself_over_a_cache_in_a_file(doctor):
    needs("tensorflow")
    source = """
        rows = tf.data.Dataset.from_tensor_slices(tf.ones((64, 2, 4)))
        rows = rows.map(lambda x: tf.ensure_shape(tf.numpy_function(slowly, [x], x.dtype), [2, 4])).cache("cache")
        for x in rows:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(slowly(x) @ weight)
            gradient = tape.gradient(loss, weight)  # gradient
            weight.assign_sub(0.001 * gradient)
            print(float(loss))
    """
    eager = (found := doctor(TENSORFLOW, source)).finding("not-compiled")
    assert (eager["where"], eager["gain_measured"]) == (found.line("gradient"), True)
    assert found["input_seconds"] < 0.04  # An epoch that fills the cache sleeps for so long.
    assert "lines 11 to 14, as a function, with tf.function" in eager["fix"]


def test_a_loop_under_a_strategy(doctor):
    needs("tensorflow")
    source = """
        import tensorflow as tf
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            weight = tf.Variable(tf.ones((4, 1)), aggregation=tf.VariableAggregation.MEAN)
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(x @ weight)
            weight.assign_sub(0.001 * tape.gradient(loss, weight))
        distributed_step = tf.function(lambda x: strategy.run(step, args=(x,)))
        rows = tf.data.Dataset.from_tensors(tf.ones((2, 4))).repeat(99)
        for x in strategy.experimental_distribute_dataset(rows):  # loop
            distributed_step(x)
        open("checkpoint", "w")
    """
    found = doctor(source)
    assert found["loop"] == found.line("loop")


JAX = """
import time, jax, numpy as np
def loss_of(weight, x):
    time.sleep(0.05)  # Only while it is traced, or run eagerly.
    return (x @ weight).sum()
def batches():
    yield from np.ones((6, 2, 4), "float32")
weight = jax.numpy.ones(4)
"""


def test_a_jax_step_that_is_not_jitted_and_reads_its_loss(doctor):
    needs("jax")
    source = """
        def update(weight, x, loss_of):
            loss, gradient = jax.value_and_grad(loss_of)(weight, x)
            return weight - 0.001 * gradient, float(loss)
        for x in batches():
            weight, loss = update(weight, x, loss_of)  # call
        np.save("checkpoint", weight)
    """
    eager = (found := doctor(JAX, source)).finding("not-compiled")
    assert (eager["where"], eager["fix"]) == (found.line("call"), "Compile `update` with jax.jit.")


def test_a_jax_step_that_is_traced_for_each_step_number(doctor):
    needs("jax")
    source = """
        import cloudpickle, copy, functools
        @functools.partial(jax.jit, static_argnums=2)
        def update(weight, x, number):
            return weight - jax.grad(loss_of)(weight, x) / (1 + number)
        assert copy.deepcopy(update).lower(weight, np.ones((2, 4)), 0)
        assert cloudpickle.loads(cloudpickle.dumps(jax.jit(abs)))(-1) == 1
        it = (np.ones((2, 4), "float32") for _ in range(9999))
        for number in range(9999):
            weight = update(weight, next(it), number)  # call
    """
    retraced = (found := doctor(JAX, source)).finding("recompiles")
    assert (retraced["where"], retraced["gain_measured"]) == (found.line("call"), True)


def test_a_read_back_beside_another_device_is_tried_without(doctor):
    needs("jax")
    source = """
        import jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        weight = jax.device_put(np.ones(4, "float32"), jax.devices()[1])
        step = jax.jit(jax.value_and_grad(lambda weight, x: (x @ weight).sum()))
        for x in np.ones((99, 2, 4), "float32"):
            loss, gradient = step(weight, x)
            total = loss.item()
    """
    found = doctor(source)
    assert ([trial["change"] for trial in found["trials"]], found["gpu_findings"]) == (["no read-back"], [])


MARKED = """
import time
def batches():
    while True:
        time.sleep(0.08)  # read
        yield [b"row"]
for number, batch in enumerate(batches()):
    time.sleep(0.1)  # step
    if number == {}:
        raise MemoryError("no room")
"""


def test_a_marked_loop_in_no_framework_gains_from_a_thread(doctor):
    found = doctor(MARKED.format(-1), options=["--loop", "7"])
    slow = found.finding("input-bound")
    assert (slow["where"], slow["gain_measured"], "feedline.watch" in slow["fix"]) == (found.line("read"), True, True)
    assert found["breakdown"][0]["name"].endswith(found.line("step").rpartition("/")[2])


def test_a_loop_that_fails_after_some_steps(doctor):
    message = doctor(MARKED.format(5), options=["--loop", "7"], status=1)
    assert "fails in its training loop, at line 10: MemoryError: no room" in message
