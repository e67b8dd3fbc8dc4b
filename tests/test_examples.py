import functools
import importlib
import json
import pathlib
import re
import shutil
import sys
import time

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from flax import nnx
from safetensors.numpy import save_file

import mxfp
from examples import calibrate, generation, llama, quickstart, serving, train_lm
from examples.benchmarks import __main__ as benchmarks
from examples.benchmarks import calibration as calibrating
from examples.benchmarks import decoding, harness, models, outliers, runner, steps, stopwatch, table
from examples.benchmarks import generation as generating
from mxfp.backends import folding

CHECKPOINTS = pathlib.Path(__file__).parent / "data/checkpoints"
TINY = steps.Model(models.Sizes(64, 96, 2, 1, batch=2, length=16), layers=2, words=96, rate=1e-3)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(quickstart, "RECIPES", ["mxfp8"])
    monkeypatch.setattr(harness, "ROUNDS", 1)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def run(monkeypatch, example, *arguments):
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    example.main()


@pytest.mark.slow
def test_quickstart_on_a_named_file(monkeypatch, tmp_path, capsys, rng):
    path = tmp_path / "model.safetensors"
    save_file(
        {"embed": np.ones((99, 64)), "up": rng.normal(size=(16, 64)).astype(jnp.bfloat16)}, path
    )
    run(monkeypatch, quickstart, path, "--tokens", 8)
    lines = capsys.readouterr().out.splitlines()
    assert "up (16, 64)" in lines[0]
    assert lines[3].startswith("mxfp8")
    assert 26 < float(lines[3].split()[3]) < 34
    with pytest.raises(SystemExit):
        run(monkeypatch, quickstart, path, "--tensor", "down")
    assert "no float matrix 'down'" in capsys.readouterr().err
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SystemExit):
        run(monkeypatch, quickstart, path)
    assert f"cannot use {path}" in capsys.readouterr().err


@pytest.mark.slow
def test_quickstart_without_the_extras(monkeypatch, capsys):
    for package in ("safetensors", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, package, None)
    bare = importlib.reload(quickstart)
    bare.RECIPES = ["mxfp8"]
    run(monkeypatch, bare, "--tokens", 8)
    assert "a random matrix" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        run(monkeypatch, bare, "model.safetensors")
    assert bare.INSTALL in capsys.readouterr().err


@pytest.mark.slow
def test_quickstart_says_when_it_is_offline(monkeypatch, capsys):
    def offline(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    run(monkeypatch, quickstart, "--tokens", 8)
    output = capsys.readouterr()
    assert "using random data" in output.err
    assert "a random matrix" in output.out


def test_the_harness_refuses_to_time_a_wrong_result():
    x = jnp.ones((64, 64))
    wrong = harness.Contender(
        "wrong", lambda x: x.at[3, 3].set(jnp.nan), (x,), harness.close_to(x, 1)
    )
    with pytest.raises(AssertionError, match="a row is off"):
        harness.measure([wrong])


def test_a_benchmark_prints_its_floor(monkeypatch, capsys):
    monkeypatch.setattr(table, "ceilings", lambda: harness.Work(1e6, 1e9, 1e9))
    benchmarks.run("select", [(4, 10, 2)])
    peer, ours = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert (peer[2], ours[2], ours[4]) == ("`lax.top_k`", "**ours**", "160")


@pytest.mark.slow
def test_train_lm_learns_and_plots(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(train_lm.SIZES, "small", train_lm.Size(32, 32, 1, 4, 16, 80, 1))
    text, picture = tmp_path / "text", tmp_path / "loss.png"
    text.write_text("naïve words\r\n" * 99, encoding="utf-8")
    lean = "--fused-loss", "--small-optimizer"
    run(monkeypatch, train_lm, "--text", text, "--plot", picture, "--recipes", "fp8", *lean)
    losses = re.findall(r"held-out loss (\S+)", capsys.readouterr().out)
    assert [float(loss) < np.log(256) - 2 for loss in losses] == [True, True]
    assert picture.read_bytes().startswith(b"\x89PNG")
    text.write_text("short")
    with pytest.raises(SystemExit):
        run(monkeypatch, train_lm, "--text", text)
    assert "it has 5 bytes" in capsys.readouterr().err


@pytest.mark.slow
def test_train_lm_with_experts_over_two_seeds(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(train_lm.SIZES, "small", train_lm.Size(32, 64, 1, 4, 16, 80, 1))
    (text := tmp_path / "text").write_text("some words " * 99)
    arguments = "--text", text, "--plot", tmp_path / "loss.png", "--experts", 4, "--seeds", 2
    run(monkeypatch, train_lm, *arguments)
    losses = np.array(re.findall(r"held-out loss (\S+)", capsys.readouterr().out), float)
    by_recipe = losses.reshape(2, 3)
    assert losses.max() < np.log(256) - 2
    np.testing.assert_allclose(by_recipe[:, 2], by_recipe[:, :2].mean(1), atol=2e-4)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 8, reason="it needs 8 devices")
def test_train_lm_on_a_mesh_follows_one_device(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(train_lm.SIZES, "small", train_lm.Size(32, 32, 1, 4, 16, 10, 1))
    (text := tmp_path / "text").write_text("some words " * 99)
    arguments = "--text", text, "--plot", tmp_path / "loss.png"
    run(monkeypatch, train_lm, *arguments)
    run(monkeypatch, train_lm, *arguments, "--mesh", "4x2")
    losses = np.array(re.findall(r"held-out loss (\S+)", capsys.readouterr().out), float)
    np.testing.assert_allclose(losses[2:], losses[:2], rtol=2e-3)
    with pytest.raises(SystemExit):
        run(monkeypatch, train_lm, *arguments, "--mesh", "3x1")
    assert "must divide the batch of 4" in capsys.readouterr().err


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
@jax.default_matmul_precision("highest")
def test_llama_matches_transformers_only_with_the_right_pairing():
    expected, tokens = np.load(CHECKPOINTS / "expected.npz")["llama"], np.arange(12)[None]
    right, wrong = (
        llama.load(CHECKPOINTS / "llama", jnp.float32, layout=x) for x in (None, "interleaved")
    )
    np.testing.assert_allclose(right(tokens), expected, atol=1e-3)
    assert np.abs(wrong(tokens) - expected).max() > 0.1
    assert llama.answer(right, tokens.tolist(), count=1) == [[expected[0, -1].argmax()]]


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
@jax.default_matmul_precision("highest")
def test_a_batch_of_prompts_continues_as_each_does_without_a_cache():
    model, prompts = llama.load(CHECKPOINTS / "llama", jnp.float32), [[3, 1, 4, 1, 5], [9, 2]]
    tokens = np.stack(list(generation.stream(model, prompts, 6, chunk=2)), axis=1)
    assert tokens.shape == (2, 6)
    texts = [[*prompt, *row, 0, 0, 0][:11] for prompt, row in zip(prompts, tokens, strict=True)]
    likeliest = nnx.jit(lambda model: model(np.array(texts)).argmax(axis=2))(model)
    for prompt, row, expected in zip(prompts, tokens, likeliest, strict=True):
        np.testing.assert_array_equal(row, expected[len(prompt) - 1 :][:6])


@pytest.mark.slow
@jax.default_matmul_precision("highest")
def test_a_queue_of_prompts_is_answered_as_each_is_alone(rng):
    model = llama.load(CHECKPOINTS / "llama", jnp.float32)
    prompts = [rng.integers(16, size=n).tolist() for n in (1, 17, 3, 3, 17, 1, 3)]
    alone = [llama.answer(model, [prompt], count=9)[0] for prompt in prompts]
    end = alone[1][3]
    expected = [x[: x.index(end) + 1] if end in x else x for x in alone]
    assert len(set(map(len, expected))) > 1
    # The long prompts take several steps, and wait for pages that others have used.
    sizes = {"rows": 3, "pages": 11, "page_size": 4, "step_tokens": 7, "chunk": 3}
    assert sorted(serving.serve(model, prompts, 9, [end], **sizes)) == list(enumerate(expected))
    with pytest.raises(
        ValueError, match="Prompt 1 and its answer need 12 pages, but there are only 11"
    ):
        next(serving.serve(model, prompts, 28, **sizes))


class Coin(nnx.Module):
    """After the token 3, its logits are NaN."""

    def init_caches(self, *sizes):
        pass

    def next_logits(self, tokens, lengths=None):
        return jnp.where(tokens[:, -1:] == 3, jnp.nan, jnp.log(jnp.array([0.1, 0.6, 0.3])))

    init_pages = init_caches

    def paged_logits(self, tokens, batch):
        return self.next_logits(tokens[batch.query_starts[1:] - 1, None])


@pytest.mark.parametrize("loop", [generation.stream, serving.serve])
def test_no_token_is_drawn_from_nan(loop):
    with pytest.raises(FloatingPointError, match="after prompt 1 are not finite"):
        list(loop(Coin(), [[0], [3]], 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "shares"),
    [
        ((0, None), [0, 1, 0]),
        ((1, None), [0.1, 0.6, 0.3]),
        ((1, 9), [0.1, 0.6, 0.3]),
        ((0.5, 2), [0, 0.8, 0.2]),
        ((1, None, 0.7), [0, 2 / 3, 1 / 3]),
    ],
)
def test_each_step_draws_afresh_from_the_samplers_distribution(sampler, shares):
    def draw(**options):
        return np.stack(
            list(generation.stream(Coin(), [[0]], 2000, generation.Sampler(*sampler), **options))
        )

    np.testing.assert_allclose(np.bincount(draw()[:, 0], minlength=3) / 2000, shares, atol=0.04)
    np.testing.assert_array_equal(draw(), draw(chunk=100))
    assert (draw() != draw(seed=1)).any() == bool(sampler[0])


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama, whose words are the numbers below 16."""
    shutil.copytree(CHECKPOINTS / "llama", folder := tmp_path / "model")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(16)}, "0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("error:(?s).*fuses", "error:calibrate")
def test_one_command_calibrates_and_exports_a_mix(monkeypatch, folder, tmp_path, capsys, rng):
    tokens, out = rng.integers(0, 16, 400), tmp_path / "out"
    (text := tmp_path / "text").write_text(" ".join(map(str, tokens)))
    mix = "--formats", "nvfp4", "mxfp8", "--bits", 6
    run(monkeypatch, calibrate, folder, text, out, *mix, "--length", 64, "--held-out", 2)
    before, after = map(float, re.findall(r"perplexity (\S+),", capsys.readouterr().out))
    expected = llama.perplexity(llama.load(folder, llama.default_dtype()), tokens[256:384], 64)
    assert before == pytest.approx(expected, abs=1e-3)
    assert 0 < abs(np.log(after / before)) < 0.2
    packed = [x for x in mxfp.load(out).values() if isinstance(x, mxfp.QTensor)]
    assert (len(packed), {x.format.name for x in packed}) == (14, {"nvfp4", "mxfp8"})
    assert (out / "tokenizer.json").exists()
    for arguments, message in {
        (out,): "pass --overwrite",
        (folder, "--overwrite"): "holds the model itself",
        (tmp_path / "new",): "has 0 windows of 512 tokens",
        (tmp_path / "new", "--bits", 5): "several --formats",
    }.items():
        with pytest.raises(SystemExit):
            run(monkeypatch, calibrate, folder, text, *arguments)
        assert message in capsys.readouterr().err
    monkeypatch.delattr(mxfp, "calibrate")  # The rows are shorter than int4's groups.
    short = "--length", 64, "--held-out", 2
    with pytest.raises(SystemExit):
        run(monkeypatch, calibrate, folder, text, tmp_path / "new", "--formats", "int4", *short)
    assert "whole blocks of 128" in capsys.readouterr().err
    assert not any((tmp_path / "new").iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "xielu"}, "its hidden_act is xielu"),
        ({"mlp_bias": True}, "no tensor model.layers.0.mlp.down_proj.bias"),
        ({"num_hidden_layers": 1}, "no use for the tensor model.layers.1"),
    ],
)
def test_llama_refuses_a_config_that_it_cannot_follow(change, message, folder):
    (folder / "config.json").write_text(json.dumps(llama.read_config(folder) | change))
    with pytest.raises(ValueError, match=message):
        llama.load(folder, jnp.float32)


@pytest.mark.torch
@jax.default_matmul_precision("highest")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True, "hidden_act": "gelu"}),
        ("qwen3", {"rms_norm_eps": 0.1, "hidden_act": "gelu_pytorch_tanh"}),
        ("mistral", {"sliding_window": 4, "hidden_act": "relu2"}),
    ],
)
def test_llama_follows_its_config_as_transformers_does(family, settings, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **settings)
    theirs, tokens = transformers.AutoModelForCausalLM.from_config(config), np.arange(12)[None]
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.normal_(std=0.5)
        expected = theirs(torch.tensor(tokens)).logits
    theirs.save_pretrained(tmp_path)
    actual = nnx.jit(lambda model: model(tokens))(llama.load(tmp_path, jnp.float32))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_llama_prints_its_table(monkeypatch, folder, tmp_path, capsys):
    run(monkeypatch, llama, folder, "--weights", "mxfp4", "--prompt", "3", "4 5", "--tokens", 2)
    assert re.search(
        r"\| mxfp4 \| fp8 \| \d+\.\d+ .* '\d+ \d+', '\d+ \d+' \|", capsys.readouterr().out
    )
    out = tmp_path / "out"
    run(
        monkeypatch,
        llama,
        folder,
        "--weights",
        "fp8",
        "--prompt",
        "3",
        "--tokens",
        3,
        "--export",
        out,
    )
    assert "| fp8 | fp8 |" in capsys.readouterr().out
    assert (out / "tokenizer.json").exists()
    assert mxfp.load(out)["model.layers.0.mlp.up_proj.weight"].format.name == "fp8"


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
@jax.default_matmul_precision("highest")
@pytest.mark.parametrize("format", ["nvfp4", "fp8_block2d"])
def test_llama_runs_an_export_without_changing_a_code(format, tmp_path):
    llama.export(CHECKPOINTS / "llama", tmp_path, format)
    packed, floats = (llama.load(tmp_path, jnp.float32, keep_packed=x) for x in (True, False))
    kernel = packed.layers[1].attention.out.kernel.get_value()
    stored = mxfp.load(tmp_path)["model.layers.1.self_attn.o_proj.weight"]
    assert np.asarray(kernel.values).tobytes() == np.asarray(stored.values).T.tobytes()
    run = nnx.jit(lambda model: model(np.arange(12)[None]))
    np.testing.assert_allclose(run(packed), run(floats), atol=1e-4)


@pytest.mark.slow
def test_a_decoding_job_carries_its_caches(monkeypatch):
    monkeypatch.setattr(decoding, "SIZES", models.Sizes(128, 64, 1, 1, batch=1, length=1))
    monkeypatch.setattr(decoding, "LAYERS", 1)
    job = decoding.job(("fp8",), scan=True)
    firsts = []
    for entrant in job.entrants.values():
        step = stopwatch._stepper(entrant, jax.jit(entrant.fn), entrant.prepare(*job.inputs()))
        firsts.append(step())
        assert not np.array_equal(step(), firsts[-1])
    _, scanned, _, by_qwix, in_four_bits, ours = (stopwatch._error(x, firsts[0]) for x in firsts)
    assert scanned < 0.01 < ours < 0.1
    assert 0.01 < by_qwix < in_four_bits < 0.2


@pytest.mark.slow
def test_an_outlier_job_keeps_blocks_in_the_operand_that_it_names():
    operands = outliers.job(outliers.SHARES["lhs"], (128, 256, 256)).inputs()
    lhs, rhs = (np.asarray(folding.fold(mxfp.quantize(x, "mxfp8")).scales) for x in operands)
    assert lhs.reshape(128, 2, 4).any(axis=(0, 2)).all()
    assert not rhs.any()


def test_the_calibration_benchmark_reaches_every_matrix():
    inputs = jax.eval_shape(lambda: models.inputs(calibrating.SIZES, calibrating.LAYERS))
    rows = mxfp.report(mxfp.quantize_fn(calibrating.model), *inputs).rows
    assert sum(row.recipe == "mxfp8" for row in rows) == 7


def test_a_ratio_is_over_the_fastest_peer_or_is_left_out():
    def ratios(*failed):
        """Of the entrants that ran: over the best peer, and over bf16."""
        times = {"bf16, scanned": 4, "bf16, PyTorch": 3, "**ours**": 2, "qwix": 2.5}
        results = {who: stopwatch.Result(seconds) for who, seconds in times.items()}
        rows = list(runner.rows(stopwatch.Job(), results | dict.fromkeys(failed)))
        assert all(row[1:4] == ["failed", "", ""] for row in rows[4:])
        return [[row[column] for row in rows[:4]] for column in (2, 3)]

    over_peer, over_bf16 = ["0.62", "0.83", "1.25", "1.00"], ["0.75", "1.00", "1.50", "1.20"]
    assert ratios() == ratios("**another**") == [over_peer, over_bf16]
    assert ratios("torchao") == [[""] * 4, over_bf16]
    assert ratios("bf16, unrolled") == [[""] * 4] * 2


def test_a_step_that_does_not_learn_as_bf16_does_has_no_time():
    losses = {"bf16": (10, 9.9), "near": (10, 9.91), "stuck": (10, 10), "nan": (10, np.nan)}
    results = {who: stopwatch.Result(1, losses=curve) for who, curve in losses.items()}
    checked = runner.checked(steps.job(TINY), results)
    assert [who for who, result in checked.items() if result] == ["bf16", "near"]


def _broken_script():
    raise MemoryError("no room")


def _tiny_training():
    job = steps.job(TINY)
    names = "bf16, unrolled", "bf16, scanned", "**`mxfp8`**, unrolled"
    entrants = {"broken": job.entrants[names[0]]._replace(fn=lambda *_: 1 / 0)}
    entrants |= {who: job.entrants[who] for who in names}
    return job._replace(entrants=entrants, scripts={"script": _broken_script})


def _tiny_dot():
    wrong = stopwatch.Entrant(lambda x: x @ x + 1)
    entrants = {"bf16": stopwatch.Entrant(lambda x: x @ x), "wrong": wrong}
    return stopwatch.Job(lambda: (jnp.eye(8),), entrants, tolerance=0.1)


@pytest.mark.slow
def test_jobs_are_measured_although_some_entrants_fail(capsys):
    config = json.loads((CHECKPOINTS / "llama/config.json").read_bytes())
    generation = functools.partial(generating.job, ["none"], config)
    with pytest.raises(SystemExit, match=r"above: train, broken; train, script; dot, wrong\.$"):
        runner.run({"train": _tiny_training, "dot": _tiny_dot, "generation": generation})
    output = capsys.readouterr()
    assert all(why in output.err for why in ("ZeroDivisionError", "no room", "wrong is off by"))
    rows = [line.split(" | ") for line in output.out.splitlines()[4:]]
    assert len(rows) == 11
    assert [row[1] for row in rows if row[2] == "failed"] == ["broken", "script", "wrong"]
    assert max(float(row[4]) for row in rows[1:3]) == 1


@pytest.mark.slow
def test_an_entrant_that_compiles_for_too_long_is_given_up():
    job = functools.partial(stopwatch.Job, scripts={"slow": functools.partial(time.sleep, 600)})
    with pytest.raises(SystemExit, match="job, slow"):
        runner.run({"job": job}, compile_seconds=1)


@pytest.mark.slow
def test_joining_projections_keeps_a_models_logits():
    config = json.loads((CHECKPOINTS / "llama/config.json").read_bytes())
    logits = nnx.jit(lambda model: model(np.arange(12)[None]))
    apart, joined = (logits(generating.random_model(config, "none", x)) for x in (False, True))
    np.testing.assert_allclose(joined, apart, atol=0.01 * np.abs(apart).max())
    by_qwix = logits(generating.random_model(config, "none", True, jnp.float8_e4m3fn))
    assert 0.01 < stopwatch._error(by_qwix, apart) < 0.1


def test_a_random_model_has_every_layer_packed():
    config = json.loads((CHECKPOINTS / "llama/config.json").read_bytes()) | {"num_hidden_layers": 3}
    model = generating.random_model(config, "fp8")
    report = mxfp.report(model, jnp.zeros((1, 1), int))
    kernels = [layer.mlp.up_proj.kernel for layer in model.layers]
    assert len(set(map(id, kernels))) == 3
    assert all(kernel.get_value().format.name == "fp8" for kernel in kernels)
    assert sum("up_proj" in (row.path or "") for row in report.rows) == 3


@pytest.mark.torch
@pytest.mark.parametrize(
    ("package", "remat"), [("torch", False), ("torch", True), ("torchao", False)]
)
def test_the_step_in_torch_learns_as_the_one_in_jax_does(package, remat):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip(package)
    from examples.benchmarks import torch_llama

    sizes = TINY.sizes._replace(batch=1, length=32) if remat else TINY.sizes
    model, float8 = TINY._replace(sizes=sizes, remat=remat), package == "torchao"
    entrant, inputs = steps.job(model).entrants["bf16, unrolled"], steps.inputs(model)
    in_jax = stopwatch._stepper(entrant, jax.jit(entrant.fn), entrant.prepare(*inputs))
    in_torch = torch_llama.trainer(model, float8, *jax.tree.map(torch.from_dlpack, inputs))
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        torch_llama.compile_parts(model, float8, "cpu")
        with torch._dynamo.config.patch(error_on_recompile=True):
            losses = [[float(step()) for _ in range(5)] for step in (in_torch, in_jax)]
    assert stopwatch.loss_error(*losses) < (0.15 if float8 else 0.03)
