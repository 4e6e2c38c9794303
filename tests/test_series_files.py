import functools
import gzip
import http.server
import threading
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fmd_jax import InputError, infer_schema, read_series
from fmd_jax.data import ucr
from fmd_jax.schema import series_files
from fmd_jax.schema.series_options import Options

X = np.array([[1.5, 2, -3.25], [4, np.nan, 6], [7, 8.5, np.nan]])
Y = [1, 2, 1]
ARFF = "@relation r\n" + "".join(f"@attribute a{i} numeric\n" for i in range(3)) + "@attribute c {1,2}\n@data\n"
LONG = "a,{1},1,2\na,{0},1,1.5\na,{2},1,-3.25\nb,{0},2,4\nb,{2},2,6\nc,{0},1,7\nc,{1},1,8.5\n"
SPELLINGS = {
    "ucr.tsv": "1\t1.5\t2\t-3.25\n2\t4\tNaN\t6\n1\t7\t8.5\tNaN\n",
    "spaces.txt": "  1.0000e+00  1.5  2 -3.25\n  2.0000e+00 4 nan 6\n 1.0000e+00 7 8.5\n",
    "bare": "1,1.5,2,-3.25\r2,4,,6\r1,7,8.5,\r",
    "german.csv": "\ufeffMessung 3\r\n\r\n1;1,5;2;-3,25\r\n;;;\r\n2;4;;6\r\n1;7;8,5;\r\n",
    "wide.csv": "Export,,,,\n,t1,t2,t3, Label \n0,1.5,2,-3.25,1\n1,4,,6,2\n2,7,8.5,NA,1\n",
    "pandas.csv": "label,0,1,2\n1,1.5,2,-3.25\n2,4,,6\n1,7,8.5,\n",
    "wavelengths.csv": "class,810.5,812.4,814.3\n1,1.5,2,-3.25\n2,4,,6\n1,7,8.5,\n",
    "y.csv": "y,a,b,c\n1,1.5,2,-3.25\n2,4,,6\n1,7,8.5,\n",
    "long.csv": "ID,Time,label,value\n" + LONG.format(10, 20, 30),
    "months.csv": "id,date,class,value\n" + LONG.format("31/01/2024", "29/02/2024", "31/03/2024"),
    "plain.ts": "# é\n@problemName p\n@classLabel true 1 2\n@data\n1.5,2,-3.25:1\n4,?,6:2\n7,8.5:1\n",
    "stamps.ts": (
        "@timeStamps True\n@classLabel true 1 "
        "2\n@DATA\n(0:01,1.5),(0:02,2),(0:03,-3.25):1\n(0:03,6),(0:01,4),(0:02,?):2\n(0:01,7),(0:02,8.5):1\n"
    ),
    "sparse.arff": ARFF + "{0 1.5,1 2,2 -3.25}\n{0 4, 1 ?, 2 6, 3 2}\n{0 7,1 8.5,2 ?,3 1}\n",
    "negative.ts": "@timeStamps true\n@classLabel true 1 2\n@data\n"
    "(-10,1.5),(-9.5,2),(2,-3.25):1\n(-1,6),(-3,4),(-2,?):2\n(9,7),(10,8.5):1\n",
    "dated.ts": "@timeStamps true\n@classLabel true 1 2\n@data\n"
    "(30.12.2023,1.5),(31.12.2023,2),(01.01.2024,-3.25):1\n(1.2.2024,6),(30.1.2024,4),(31.1.2024,?):2\n"
    "(31.12.2023,7),(01.01.2024,8.5):1\n",
    "mm.yyyy.csv": "id,date,class,value\n" + LONG.format("11.2019", "12.2019", "01.2020"),
    "quarters.csv": "shop,period,class,value\n" + LONG.format("Q3 2019", "Q4 2019", "Q1 2020"),
    "nixtla.csv": "unique_id,ds,label,y\n" + LONG.format(0, 1, 2),
    "target.csv": "id,date,label,target\n" + LONG.format("2024-01-30", "2024-01-31", "2024-02-01"),
    "units.csv": "id,time,label,v\n" + LONG.format(0, 1, 2).replace("\n", " kg\n"),
    "subject.csv": "subject,label,t0,t1,t2\n101,1,1.5,2,-3.25\n102,2,4,,6\n103,1,7,8.5,\n",
    "flat.arff": ARFF + "1.5,2,-3.25,1\n4,?,6,2\n7,8.5,?,1\n",
}


def rewritten(path, **options):
    series, _, form, layout, _ = series_files.read(path, Options(**options))
    classes, copy = (
        None if series.labels is None else tuple(np.unique(series.labels).tolist()),
        path.with_name(f"copy-{path.name}"),
    )
    series_files.write(copy, [series.take([0]), series.take([1, 2])], 3, form, layout, classes, ragged=True)
    return read_series(copy, **options)


@pytest.mark.parametrize(
    "name", [*SPELLINGS, "arrays.npz", "wide.parquet", "wide.xlsx", "ucr.xlsx", "ucr.tsv.gz", "wide.utf16"]
)
def test_every_format_gives_the_same_arrays_and_is_written_back(tmp_path, name):
    path = tmp_path / name
    if name.endswith("npz"):
        np.savez(path, X=X, y=Y)
    elif name.endswith("parquet"):
        pd.DataFrame(X, columns=list("abc")).assign(label=Y).to_parquet(path)
    elif name.endswith("xlsx"):
        frame = pd.DataFrame(X, columns=list("abc"), index=pd.Index(Y, name="label")).reset_index()
        frame.to_excel(path, header=name == "wide.xlsx", index=False)
    elif name.endswith("gz"):
        path.write_bytes(gzip.compress(SPELLINGS["ucr.tsv"].encode()))
    elif name.endswith("utf16"):
        path.write_text(SPELLINGS["wide.csv"], "utf-16")
    else:
        path.write_bytes(SPELLINGS[name].encode())
    for x, y in (read_series(path), rewritten(path)):
        assert_array_equal(x, X)
        assert y.tolist() == Y


def test_channels_and_text_labels(tmp_path):
    expected, labels = np.arange(12.0).reshape(3, 2, 2).transpose(0, 2, 1), ["007", "NA", "é<b>"]
    relational = (
        "@relation r\n@attribute r relational\n@attribute a numeric\n@attribute b numeric\n@end r\n@attribute c "
        "{007,NA,é<b>}\n@data\n"
    )
    texts = {
        "a.ts": "@classLabel true 007 NA é<b>\n@data\n0,1:2,3:007\n4,5:6,7:NA\n8,9:10,11:é<b>\n",
        "a.arff": relational + "'0,1\\n2,3',007\n'4,5\\n6,7',NA\n'8,9\\n10,11',é<b>\n",
        "a.csv": "Who,x,y,Kind\n1,0,2,007\n1,1,3,007\n2,4,6,NA\n2,5,7,NA\n3,8,10,é<b>\n3,9,11,é<b>\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        for x, y in (f(tmp_path / name, id="who", label="kind") for f in (read_series, rewritten)):
            assert_array_equal(x, expected)
            assert y.tolist() == labels


def test_no_labels_and_recordings(tmp_path):
    np.save(tmp_path / "a.npy", X)
    (tmp_path / "a.csv").write_text("1.5,2,-3.25\n4,,6\n7,8.5,\n")
    for name in ("a.npy", "a.csv"):
        x, y = rewritten(tmp_path / name, label="none")
        assert_array_equal(x, X)
        assert y is None
    for text in ("".join(f"{i}\n" for i in range(10)), "time,v\n" + "".join(f"{i},{i}\n" for i in range(10))):
        (tmp_path / "r.csv").write_text(text)
        assert_array_equal(read_series(tmp_path / "r.csv", cut=4)[0], [[0, 1, 2, 3], [4, 5, 6, 7], [6, 7, 8, 9]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", "", "is empty"),
        ("a.tsv", "\n \n", "is empty"),
        ("a.tsv", "1\t2\t3\t5\n\n1\t2\tabc\t5\n", "line 3, column 3: 'abc' is not a number"),
        ("a.tsv", "1\t2\tabc\n1\t2\t5\n", "line 1, column 3: 'abc' is not a number"),
        ("a.tsv", "1\t2\t-inf\n", "line 1, column 3 is infinite"),
        ("a.csv", "0.1,2,3\n0.2,2,3\n0.3,2,3\n0.4,2,3\n", "config.data.label=none"),
        ("a.csv", "1;1,234;2,500\n2;3,111;4,000\n", "config.data.decimal"),
        ("a.csv", "label,a,b\nx,1,2\nx,3,oops\n", "column 'b', row 2"),
        ("a.csv", "age,label,t0,t1,t2\n51,a,1,2,3\n23,a,4,2,1\n", "column 'age': it is neither a step"),
        ("a.csv", "t0,t1,t2,y\n1,2,3,.5\n4,2,1,.7\n4,2,2,.1\n4,2,7,.2\n", "column 'y': it is neither a step"),
        ("a.csv", "id,t0,t1,t2\n1,1,2,3\n1,4,2,1\n", "config.data.layout"),
        ("a.csv", "date,v\n2024-01-01,1\n2024-01-02,3\n", "config.data.cut"),
        ("a.arff", ARFF.replace("c {1,2}", "price numeric") + "1,2,3,0.5\n", "'price' is no step"),
        ("a.csv.gz", "nonsense", "cannot be read"),
        ("a.xlsx", "nonsense", "not a readable .xlsx"),
        ("a.csv", "id,time,v\n1,1,5\n1,1,6\n", "repeat a time"),
        ("a.csv", "id,time,label,v\n1,1,a,5\n1,2,b,6\n", "changes within a series"),
        ("a.ts", "@data\n1,2:3,4\n1,2\n", "line 3: 1 channels"),
        ("a.arff", "nonsense", "not an ARFF file"),
        ("a.npy", "nonsense", "not a NumPy file"),
        ("a.parquet", "nonsense", "not a readable Parquet"),
    ],
)
def test_bad_files_name_the_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_series(tmp_path / name)


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="pickled"):
        read_series(tmp_path / "a.npy")


def test_gunpoint_is_embedded():
    assert [read_series(path)[0].shape for path in ucr.locate("GunPoint")] == [(50, 150), (150, 150)]


def test_a_set_is_downloaded_once_and_whole(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "Tiny.zip", "w") as archive:
        for split in ("TRAIN", "TEST"):
            archive.writestr(f"Tiny/Tiny_{split}.ts", SPELLINGS["plain.ts"])
    (tmp_path / "Cut.zip").write_bytes((tmp_path / "Tiny.zip").read_bytes()[:100])
    agents = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            agents.append(self.headers["User-Agent"])

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("FMD_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    mirrors = [f"http://127.0.0.1:{server.server_port}/{folder}{{name}}.zip" for folder in ("gone/", "")]
    monkeypatch.setattr(ucr, "SOURCES", mirrors)
    try:
        first = ucr.locate("Tiny")
        with pytest.raises(InputError, match="cannot download"):
            ucr.locate("Cut")
    finally:
        server.shutdown()
        server.server_close()
    assert_array_equal(read_series(first[0])[0], X)
    assert ucr.locate("Tiny") == first
    assert {agent.split("/")[0] for agent in agents} == {"fmd_jax"}
    assert [path.name for path in (tmp_path / "cache/ucr").iterdir()] == ["Tiny"]
    with pytest.raises(InputError, match=r"put Other_TRAIN\.tsv and Other_TEST\.tsv .* in .*Other"):
        ucr.locate("Other")


@pytest.mark.parametrize(
    ("header", "firsts", "labels"),
    [
        ("country,2001,2002,2003,2004,2005,2006,2007", "xyz", None),
        ("Variety,400,402,404,406,408,410,412", "aba", list("aba")),
        ("Sorte,810.5,812.4,814.4,816.1,818.2,820.5,822.4", "aba", list("aba")),
    ],
)
def test_a_header_of_numbers_is_no_series(tmp_path, header, firsts, labels):
    rows = np.random.default_rng(0).normal(size=(3, 7)).round(2)
    lines = [",".join([first, *map(str, row)]) for first, row in zip(firsts, rows, strict=True)]
    (tmp_path / "a.csv").write_text("\n".join([header, *lines]))
    x, y = read_series(tmp_path / "a.csv")
    assert_array_equal(x, rows)
    assert labels == (None if y is None else y.tolist())


def test_a_panel_is_found_without_any_usual_name(tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 9)).round(2)
    frame = pd.DataFrame({"unit": np.repeat(range(4), 9), "cycle": np.tile(range(9), 4), "s": values.ravel()})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert_array_equal(read_series(tmp_path / "a.csv")[0], values)
    assert [column.role for column in infer_schema(frame).tables["series"]] == ["id", "time", "channel"]


def test_an_edited_schema_answers_the_question(tmp_path):
    (tmp_path / "a.csv").write_text("age,label,t0,t1,t2\n51,a,1,2,3\n23,a,4,2,1\n")
    schema = infer_schema(tmp_path / "a.csv")
    assert schema["age"].question
    schema["age"].role = "ignore"
    schema.save(tmp_path / "s.yaml")
    for answer in ({"schema": schema}, {"schema": tmp_path / "s.yaml"}, {"ignore": "Age"}):
        assert read_series(tmp_path / "a.csv", **answer)[0].tolist() == [[1, 2, 3], [4, 2, 1]]


@pytest.mark.parametrize(
    "times",
    [
        [np.round(np.arange(90) / 30, 3)] * 3,
        [np.round(np.arange(90) / 120, 3)] * 3,
        [[(pd.Timestamp(2020, 1, 30) + pd.DateOffset(months=i)).strftime("%d.%m.%Y") for i in range(30)]] * 3,
        [pd.date_range("2024", periods=20, freq="MS", tz="America/New_York").map(pd.Timestamp.isoformat)] * 3,
    ],
    ids=["30 Hz", "120 Hz", "the 30th", "summer time"],
)
def test_written_clocks_do_not_drift(tmp_path, times):
    frame = pd.DataFrame({"id": np.repeat(range(3), len(times[0])), "time": np.concatenate(times), "v": 1.5})
    frame.to_csv(tmp_path / "a.csv", index=False)
    rewritten(tmp_path / "a.csv")
    written = pd.read_csv(tmp_path / "copy-a.csv")
    assert written["time"].tolist() == frame["time"].tolist()
    assert not written["id"].isin(frame["id"]).any()


def test_filled_in_files_keep_their_ids_times_and_decimal_mark(tmp_path):
    text = "id;time;v\n" + "".join(f"{name};{t};0,5\n" for name in "ba" for t in (3, 4, 8, 20, 21, 43))
    (tmp_path / "a.csv").write_text(text)
    series, _, form, layout, origin = series_files.read(tmp_path / "a.csv", as_given=True)
    series_files.write(tmp_path / "b.csv", [series], 2, form, layout | origin, None, ragged=False)
    assert (tmp_path / "b.csv").read_text() == text
