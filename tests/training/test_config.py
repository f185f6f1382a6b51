import pytest
import yaml

from timm_lipshift import InputError
from timm_lipshift.training import TrainConfig, load_config, shipped_configs


def from_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "mine.yaml")


def test_overrides_are_typed_and_paths_stay_text():
    overrides = [
        "optimizer.lr=1e-3",
        "eps=72/255",
        "model.depths=[1, 2]",
        "data.source=2024: a #b",
        "data.img_size=16",
    ]
    config = load_config("lipshift_t", overrides)
    assert (config.optimizer.lr, config.eps, config.model.depths) == (1e-3, 72 / 255, [1, 2])
    assert (config.data.source, config.data.img_size) == ("2024: a #b", [16, 16])
    assert load_config("lipshift_t", ["eps=0.5/255"]).eps == 0.5 / 255


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epoch=3", "Did you mean epochs"),
        ("optimiser.lr=1", "Did you mean optimizer.lr"),
        ("lr=1", "Did you mean optimizer.lr"),
        ("learning_rate=1", "Did you mean optimizer.lr"),
        ("loss.temprature=1", "Did you mean loss.temperature"),
        ("model=lipshift_t", "Did you mean model.name"),
        ("epochs=0", "epochs is 0"),
        ("epochs=true", "epochs is 'true'"),
        ("epochs=2.5", "epochs is 2.5"),
        ("eps=-1", "eps is -1"),
        ("eps=nan", "finite"),
        ("eps=1/0", "eps is '1/0'"),
        ("loss.name=ema", "'emma', 'trades' or 'margin'"),
        ("model.depths=[1,", "not valid YAML"),
        ("accumulation=3", "must divide"),
        ("data.generated_count=5", "--generated PATH"),
        ("format_version=2", "upgrade"),
        ("epochs", "key=value"),
        ("base=demo", "Only a config file"),
        ("epochs=1:30", "epochs is '1:30'"),
        ("eps=1:30.5", "eps is '1:30.5'"),
        ("epochs=1e-1", "epochs is 0.1"),
        ("epochs=1e999999999", "finite"),
        ("data.flip=maybe", "valid boolean"),
        ("epochs=0x10", "epochs is '0x10'"),
        ("batch_size=10000000", "batch_size is 10000000.* 262144"),
        ("accumulation=1e7", "accumulation is 10000000.* 262144"),
        ("data.img_size=100000", "img_size is 100000.* 4096"),
        ("model.widths=[64,1e6]", "widths is 1000000.* 16384"),
        ("model.depths=[1e9]", "depths is 1000000000.* 256"),
        ("runtime.threads=1e6", "threads is 1000000.* 1024"),
    ],
)
def test_a_wrong_key_or_value_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_config("lipshift_t", [override])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    config = from_text(
        tmp_path, "data:\r\n  source: Fotos/größe\r\nloss:\r\noptimizer.lr: 1e-2\r\n", encoding
    )
    assert (config.data.source, config.optimizer.lr) == ("Fotos/größe", 0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("? [a]\n: 1", "Unknown config key"),
        ("- a", "key: value"),
        ("epochs: 1\nepochs: 2", "line 2.*set twice"),
        ("loss: {name: emma}\nloss.name: trades", "twice"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("a: " + "[" * 5000, "deeper"),
        ("#" * 100_000, "too large"),
        ("epochs: !!python/object/apply:os.getcwd []", "valid integer"),
        ("data:\n\tsource: x", "line 2"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_files(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, text)


def test_an_unknown_recipe_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean paper_cifar10"):
        load_config("paper-cifar10")


def test_a_base_gives_the_settings_that_a_file_leaves_out(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/first.yaml").write_text("base: demo\nepochs: 3\nseed: 1\nloss: {eps_ramp: 0}")
    (tmp_path / "shared/second.yaml").write_text("base: first.yaml\nseed: 2\nmodel.widths: null")
    config = from_text(tmp_path, "base: shared/second.yaml\nepochs: 4\nloss:")
    assert config == load_config("demo", ["epochs=4", "seed=2", "loss.eps_ramp=0", "model.widths=null"])
    assert "base" not in config.model_dump()


@pytest.mark.parametrize(
    ("text", "other", "message"),
    [
        ("base: mine.yaml", "", "cycle"),
        ("base: other.yaml", "base: ./mine.yaml", "cycle: .*mine.yaml -> .*other.yaml -> .*mine.yaml"),
        ("base: other.yaml", "base: dem", "other.yaml has the base 'dem'.*Did you mean demo"),
        ("base: [demo]", "", "one recipe or file"),
        ("base: other.yaml\nformat_version: 1", "format_version: 2", "upgrade"),
    ],
)
def test_bad_bases(tmp_path, text, other, message):
    (tmp_path / "other.yaml").write_text(other)
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, text)


def test_there_is_a_recipe_for_each_model():
    import timm

    for name in timm.list_models("lipshift*"):
        assert load_config(shipped_configs()[name]).model.name == name


@pytest.mark.parametrize(
    ("text", "count"),
    [("0100", 100), ("089", 89), ("1e4", 10_000), ("2.5e+3", 2500), ("1_000", 1000)],
)
def test_a_count_means_what_it_looks_like(tmp_path, text, count):
    in_file = from_text(tmp_path, f"max_steps: {text}\nmodel:\n  widths: [{text}]")
    assert in_file == load_config(TrainConfig(), [f"max_steps={text}", f"model.widths=[{text}]"])
    assert (in_file.max_steps, in_file.model.widths) == (count, [count])


@pytest.mark.parametrize("text", ["0100", "1:30", "0x10", "2024_01", "1.10", "no", "On", "2024-13-01", "1e4"])
def test_text_stays_as_written(tmp_path, text):
    config = from_text(tmp_path, f"data: {{source: {text}, flip: yes}}\nlog_with: [{text}]\neps: 010")
    assert (config.data.source, config.log_with, config.data.flip, config.eps) == (text, [text], True, 10)
    assert from_text(tmp_path, yaml.safe_dump(config.model_dump())) == config
