import pytest

from rollick.errors import InputError
from rollick.verl.hydra import read_overrides, resolve


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("1.", 1.0),
        ("-1", -1),
        ("1_000", 1000),
        ("007", "007"),
        ("True", True),
        ("NULL", None),
        ("None", "None"),
        ("", ""),
        ("'12'", "12"),
        ('"a, b: [c]"', "a, b: [c]"),
        (r"'it\'s \d'", r"it's \d"),
        (r"'C:\dir\\'", "C:\\dir\\"),
        (r"a\,b\=c", "a,b=c"),
        ("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B"),
        ("[]", []),
        ("[console,wandb]", ["console", "wandb"]),
        ("['a b.parquet', \"c\" , [1, null]]", ["a b.parquet", "c", [1, None]]),
        ("[{a: 1}]", [{"a": 1}]),
        ("runs/${a.b}/x", "runs/${a.b}/x"),
    ],
)
def test_a_value_is_read_as_hydra_reads_it(text, value):
    read = read_overrides([f"key={text}"])["key"]
    assert read == value and type(read) is type(value)


def test_later_overrides_win_and_dicts_merge():
    words = ["a=1", "++a=2", "+b={c:1,d:{e:x}}", "b.c=3", "f.g=1", "~f", "h=1", "~h=1", "i.j=1", "i=null"]
    assert read_overrides(words) == {"a": 2, "b.d.e": "x", "b.c": 3, "i": None}


@pytest.mark.parametrize(
    "word", ["a", "=1", "a..b=1", "a=1,2", "a=[1", "a=[1]]", "a={1}", "a={b:1", "a='x", "a=it's", "a=" + "[" * 5000]
)
def test_a_broken_override_is_refused(word):
    with pytest.raises(InputError):
        read_overrides([word])


def test_interpolation_keeps_types_and_reads_the_environment(monkeypatch):
    monkeypatch.setenv("VERL_TEST_ROOT", "/data")
    words = [
        "n=4",
        "a=${n}",
        "b=[${oc.env:VERL_TEST_ROOT}/${a}.parquet]",
        "c=${oc.env:VERL_TEST_UNSET,x}",
        r"d='\${n}'",
    ]
    values = read_overrides(words)
    assert [resolve(key, values) for key in "abcd"] == [4, ["/data/4.parquet"], "x", "${n}"]


@pytest.mark.parametrize("text", ["${a}", "${missing}", "${now:%H}", "${oc.env:VERL_TEST_UNSET}", "'${x.${y}}'"])
def test_interpolation_that_cannot_be_filled_in_is_refused(text):
    with pytest.raises(InputError, match="Write the value itself"):
        resolve("a", read_overrides([f"a={text}"]))
