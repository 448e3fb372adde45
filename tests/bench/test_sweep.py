"""Reading a sweep's file, and the values of options."""

import pytest

from tilewire.bench.options import Options
from tilewire.bench.sweep import read_sweep
from tilewire.bench.values import byte_range

WORKLOAD = "gemm-all-reduce-independent"
CLEAN = "m,n,datatype,blk_m\n4096,512,fp16,64\n128,256,bf16,32\n"
WANTED = [
    Options(WORKLOAD, m=4096, n=512, k=7, datatype="fp16", BLK_M=64),
    Options(WORKLOAD, m=128, n=256, k=7, datatype="bf16", BLK_M=32),
]
AS_SAVED = {
    "clean": CLEAN.encode(),
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal point": CLEAN.replace("4096", "4096.0").encode(),
    "decimal comma": CLEAN.replace(",", ";").replace("4096", "4096,0").encode(),
    "thousands": CLEAN.replace("4096", '"4,096"').encode(),
    "thousands, between semicolons": CLEAN.replace(",", ";").replace("4096", "4,096").encode(),
    "thousands with a point": CLEAN.replace(",", ";").replace("4096", "4.096").encode(),
    "case and padding": CLEAN.upper().replace(",", " , ").replace("BLK_M", "Blk M").encode(),
    "title and blank rows": ("Shapes, second try\n,,,\n" + CLEAN.replace("\n", "\n\n")).encode(),
    "title that names a column": ("Mode,split\n" + CLEAN).encode(),
    "two lines of title": ("Mode,split\nRanks,8\n" + CLEAN).encode(),
    "a row that is only a note": CLEAN.replace("blk_m\n", "blk_m,notes\n,,,,big ones\n").encode(),
    "quotes in notes": b'm,n,datatype,blk_m,notes\n4096,512,fp16,64,"a\nb"\n128,256,bf16,32,"big" 5" card\n',
    "empty columns": CLEAN.replace("\n", ",,\n").encode(),
}


def read(tmp_path, content, **flags):
    (path := tmp_path / "sweep.csv").write_bytes(content)
    return read_sweep(str(path), WORKLOAD, flags)[0]


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    assert read(tmp_path, AS_SAVED[form], m=1, k=7) == WANTED


def test_a_column_of_remarks_is_passed_over(tmp_path):
    (path := tmp_path / "rows.csv").write_text('m,Notes,n\n16,"prefill, 70B",32\n8.0,,1e2\n')
    rows, warnings = read_sweep(str(path), "gemm-all-reduce", {})
    assert ([(row.m, row.n) for row in rows], warnings) == ([(16, 32), (8, 100)], [])


def test_a_fraction_may_have_a_decimal_comma(tmp_path):
    (path := tmp_path / "rows.csv").write_text("m;skew\n4.000;1,2\n")
    assert [(row.m, row.skew) for row in read_sweep(str(path), "moe", {})[0]] == [(4000, 1.2)]


def test_an_empty_cell_takes_the_flags_value_and_any_option_is_a_column(tmp_path):
    rows = read(tmp_path, b"m,num-ranks,gemm_only,heap size\n,4,TRUE,1GiB\n5\n", m=9)
    assert rows == [
        Options(WORKLOAD, m=9, num_ranks=4, only_gemm=True, heap_size=1 << 30),
        Options(WORKLOAD, m=5),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\nm,n,blk_mm\n1,2,3\n", "line 2: unknown column 'blk_mm'; did you mean blk_m"),
        ("m,speed,colour\n1,2,3\n", "line 1: unknown column 'speed'"),
        ("m,n,M\n1,2,3\n", "line 1: the column 'M' comes twice"),
        ("m,n\n1,2\n\n3,4.5\n", "line 4: n must be a whole number, at least 1; got '4.5'"),
        ("m;n\n4.000;8\n", "line 2: m could be 4 or 4000, so write it as one of those; got '4.000'"),
        ("m\tn\n4,000\t8\n", "line 2: m could be 4 or 4000"),
        ("m,blk_m\n1,100\n", "line 2: BLK_M must be one of 16, 32, 64, 128, 256; got '100'"),
        ("m,n\n4096,5,512\n", "line 2: '512' is in column 3, which has no heading"),
        ("only_gemm,only_comm\nyes,yes\n", "line 2: --only_gemm and --only_comm exclude each other"),
        ("m,size\n1,2\n", "line 2: .* has no use for --size"),
        ('m,notes\n1,"open\n2,x\n', "line 2: a quote is left open"),
        ('m,notes\n1,"open\n2,"closed"\n3,x\n', "line 2: a quote is left open"),
        ("m,n\n1,2\n\nm,n,k\n3,4,5\n", "line 4: a second table starts here, after that on line 1"),
        ("m,notes\n,later\n", "no row under the header"),
        ("m,n\n", "no row under the header"),
        ("1,2\n3,4\n", "no line names the columns"),
        ("", "no line names the columns"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"sweep.csv: .*{message}"):
        read(tmp_path, content.encode())


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("16KiB", (16384,)),
        ("1.5 mib", (3 << 19,)),
        ("2KB", (2000,)),
        ("8", (8,)),
        ("1K:5K", (1024, 2048, 4096)),
    ],
)
def test_sizes(text, sizes):
    assert byte_range(text) == sizes


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "1KiB:", "2K:1K", "lots"])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="must"):
        byte_range(text)
