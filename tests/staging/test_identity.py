"""Which frames the cache takes for the same. A false match would train on the wrong rows."""

import collections
import datetime
import decimal
import os

import pandas as pd
import pytest
from pyspark.ml.feature import Bucketizer, OneHotEncoder, StandardScaler, StringIndexerModel
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import Window
from pyspark.sql import functions as F

from horovod_spark_ext.staging.cache import fingerprint, query_plans
from horovod_spark_ext.staging.cache.fingerprint import identify
from tests.staging.frames import assembled, write_parquet

MANY, LONG = ", ".join(map(str, range(60))), "x" * 5000
# Each differs from its neighbours in one detail that Spark's plan strings or hashes can lose.
EXPRESSIONS = f"""
    a; b; a + 1; a + 2; a + 1L; a - b; b - a; a + 0.1d; a + 0.10000000000000002d; a + 0.1; -0.0d; 0.0d;
    cast(s as int); try_cast(s as int); a / b; try_divide(a, b); 'null'; cast(null as string); 'a'; 'A';
    'a' collate UTF8_LCASE; x'01'; x'02'; date'2020-01-01'; date'2020-01-02'; interval 1 day;
    interval 2 days; timestamp'2020-01-01 00:00:00'; timestamp'2020-01-01 00:00:00.000001'; '{LONG}a';
    '{LONG}b'; a in ({MANY}, 98); a in ({MANY}, 99); case when a > 0 then 1 when a > 1 then 2 end;
    case when a > 0 then 1 else 2 end; case when a > 0 then 2 else 1 end; a between 1 and 2;
    a between 1 and 3; b between 1 and 2; round(a, 1); round(a, 2); bround(a, 1); s like 'a%';
    s like 'a%' escape '/'; s ilike 'a%'; trim(s); ltrim(s); trim('a' from s);
    transform(array(a), (x, i) -> x); transform(array(a), (x, i) -> i); struct(a, b).a; struct(a, b).b;
    element_at(array(a), 1); try_element_at(array(a), 1); hash(a); xxhash64(a); coalesce(a, b);
    coalesce(b, a); sum(a); sum(distinct a); try_sum(a); sum(a) filter (where b > 0); first(a);
    first(a, true); approx_count_distinct(a, 0.1); approx_count_distinct(a, 0.2); percentile(a, 0.1);
    percentile(a, 0.2); lag(a) over (order by b); lag(a, 2) over (order by b);
    lag(a) over (order by b desc); lag(a) over (order by b nulls last);
    lag(a) ignore nulls over (order by b); sum(a) over (order by b rows 1 preceding);
    sum(a) over (order by b range 1 preceding); explode(array(a)); explode_outer(array(a));
    (select max(a) from t); (select min(a) from t); to_date(s, 'yyyy-MM-dd'); to_date(s, 'yyyy-dd-MM')
"""
QUERIES = """
    select * from t limit 1; select * from t limit 2; select * from t limit 1 offset 1;
    select distinct * from t; select * from t union select * from t;
    select * from t union all select * from t; select * from t except select * from t;
    select * from t except all select * from t; select x.a from t x join t y on x.a = y.b;
    select y.a from t x join t y on x.a = y.b; select x.a from t x left join t y on x.a = y.b;
    select x.a from t x left anti join t y on x.a = y.b;
    with p as (select 1 c), q as (select 2 c) select * from p;
    with p as (select 1 c), q as (select 2 c) select * from q; select * from t where a in (select b from t);
    select * from t where a not in (select b from t); select * from range(5); select * from range(6);
    select * from range(0, 5, 2); values (1), (2); values (1), (3)
"""


@pytest.fixture
def source(tmp_path):
    return write_parquet(tmp_path / "a file.parquet", a=[1, 2], b=[3, 4], s=["5", "x"])


def frames(spark, source):
    def read():
        return spark.read.parquet(source)

    read().createOrReplaceTempView("t")
    texts = [f"select {text.strip()} c from t" for text in EXPRESSIONS.split(";")] + QUERIES.split(";")
    if spark.version.startswith("3."):  # It has no collations.
        texts = [text for text in texts if "collate" not in text]
    wide = [F.col("a").alias(f"c{i}") for i in range(40)]
    return {text: spark.sql(text) for text in texts} | {
        "fill 0": read().fillna(0),
        "fill 1": read().fillna(1),
        "unique a": read().dropDuplicates(["a"]),
        "unique b": read().dropDuplicates(["b"]),
        "wide a": read().select(*wide, F.col("a").alias("last")),
        "wide b": read().select(*wide, F.col("b").alias("last")),
        "broadcast": read().join(F.broadcast(read()), "a"),
        "rank": read().select(F.rank().over(Window.orderBy("a"))),
        "decimal": read().select(F.lit(decimal.Decimal("1.5"))),
        "time": read().select(F.lit(datetime.datetime(2020, 1, 1))),
        "schema": spark.read.schema("b long, a long").parquet(source),
        "text": spark.read.schema("a string").csv(source),
        "text, header": spark.read.schema("a string").csv(source, header=True),
        "pandas 1": spark.createDataFrame(pd.DataFrame({"a": [1] * 500})),
        "pandas 2": spark.createDataFrame(pd.DataFrame({"a": [1] * 499 + [2]})),
        "assembled": assembled(read()),
        "assembled b, a": assembled(read(), ("b", "a")),
        "assembled, keep": assembled(read(), handleInvalid="keep"),
        "vector": read().select(array_to_vector(F.array("a"))),
        "array of float32": assembled(read()).select(vector_to_array("v", "float32")),
        "array of float64": assembled(read()).select(vector_to_array("v", "float64")),
    }


@pytest.mark.release
def test_frames_built_twice_match_each_other_and_no_other_frame(spark, source, settings, monkeypatch):
    monkeypatch.setattr(fingerprint, "_meaningful_settings", lambda _: {})  # Most of the time goes there.
    with settings({"spark.sql.execution.arrow.pyspark.enabled": "true"}):  # Or a pandas frame is an RDD.
        first, second = ({text: identify(df) for text, df in frames(spark, source).items()} for _ in range(2))
    assert {text: found.doubt for text, found in first.items() if found.doubt} == {}
    assert [text for text in first if first[text].digest != second[text].digest] == []
    by_digest = collections.defaultdict(list)
    for text, found in first.items():
        by_digest[found.digest].append(text)
    assert [texts for texts in by_digest.values() if len(texts) > 1] == []


@pytest.mark.release
def test_indexed_frames_match_only_if_their_labels_and_settings_do(spark, source):
    def indexed(labels, invalid="keep"):
        return StringIndexerModel.from_labels(labels, "s", "out", invalid)

    def digests():
        df = spark.read.parquet(source)
        stages = [
            *(indexed(labels) for labels in (["5", "x"], ["x", "5"], ["5", "y"])),
            *(indexed(["5", "x"], invalid) for invalid in ("skip", "error")),
            *(OneHotEncoder(inputCol=name, outputCol="out").fit(df).setInputCol("a") for name in "ab"),
            *(Bucketizer(splits=[0, edge, 9], inputCol="a", outputCol="out") for edge in (1, 2)),
        ]
        # Without the column's metadata, only the function's closure tells the labels.
        found = [identify(each.transform(df).select(F.col("out").alias("o", metadata={}))) for each in stages]
        assert [each.doubt for each in found if each.doubt] == []
        return [each.digest for each in found]

    first = digests()
    assert len(set(first)) == len(first) and first == digests()


def test_a_miss_names_the_spark_ml_stage_that_causes_it(spark, source):
    df = assembled(spark.read.parquet(source))
    scaled = StandardScaler(inputCol="v", outputCol="out").fit(df).transform(df)
    assert "it uses StandardScalerModel" in identify(scaled).advice


DOUBTFUL = {
    "rand": lambda df: df.withColumn("r", F.rand()),
    "seeded rand": lambda df: df.where(F.rand(1) < 0.5),
    "rand in a subquery": lambda df: df.sparkSession.sql("select (select rand(1)) from {df}", df=df),
    "rand under an assembler": lambda df: assembled(df.withColumn("a", F.rand(1))),
    "rand in a vector": lambda df: df.select(array_to_vector(F.array(F.rand(1)))),
    "uuid": lambda df: df.selectExpr("uuid()"),
    "row ids": lambda df: df.select(F.monotonically_increasing_id()),
    "sample": lambda df: df.sample(0.5, seed=1),
    "randomSplit": lambda df: df.randomSplit([0.5, 0.5], seed=1)[0],
    "Python UDF": lambda df: df.select(F.udf(str, useArrow=False)("a")),
    "pandas UDF": lambda df: df.select(F.pandas_udf(lambda a: a, "long")("a")),
    "mapInArrow": lambda df: df.mapInArrow(lambda batches: batches, df.schema),
    "applyInPandas": lambda df: df.groupBy("a").applyInPandas(lambda group: group, df.schema),
    "reflection": lambda df: df.selectExpr("reflect('java.lang.System', 'nanoTime')"),
    "RDD": lambda df: df.sparkSession.createDataFrame(df.rdd, df.schema),
    "RDD in a subquery": lambda df: df.sparkSession.sql(
        "select * from {df} where a in (select * from {rdd})",
        df=df,
        rdd=df.sparkSession.createDataFrame([(1,)], "a long"),
    ),
}
# These may read anything, so not even the same frame object matches.
UNCHECKED = {"Python UDF", "pandas UDF", "mapInArrow", "applyInPandas", "reflection", "RDD"}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_when_in_doubt_at_most_the_same_frame_object_matches(spark, source, case):
    one, other = (DOUBTFUL[case](spark.read.parquet(source)) for _ in range(2))
    first, again = identify(one), identify(one)
    assert first.doubt
    assert (first.digest == again.digest) == (case not in UNCHECKED)
    assert again.digest != identify(other).digest


@pytest.mark.parametrize(
    "expression",
    [
        "current_timestamp()",
        "current_date()",
        "unix_timestamp()",
        "localtimestamp()",
        "current_database()",
        "(select now())",
        "cast('today' as date)",
        "to_timestamp(concat('n', 'ow'))",
    ],
)
def test_a_frame_that_reads_the_clock_does_not_even_match_itself(spark, expression):
    df = spark.createDataFrame([(1,)]).selectExpr(expression)
    assert identify(df).digest != identify(df).digest


def test_settings_change_the_key_unless_they_only_change_the_speed(spark, source, settings):
    df, digests = spark.read.parquet(source), []
    for name, value in [
        ("spark.sql.shuffle.partitions", "7"),
        ("spark.sql.session.timeZone", "Asia/Tokyo"),
        ("spark.sql.ansi.enabled", str(spark.conf.get("spark.sql.ansi.enabled") == "false").lower()),
        ("spark.sql.files.ignoreCorruptFiles", "true"),
        ("spark.sql.legacy.timeParserPolicy", "LEGACY"),
        ("orc.force.positional.evolution", "true"),
    ]:
        with settings({name: value}):
            digests.append(identify(df).digest)
    assert digests[0] == identify(df).digest
    assert len(set(digests)) == len(digests)


def test_a_plan_that_cannot_be_inspected_is_a_miss_and_its_files_are_still_checked(
    spark, source, monkeypatch
):
    monkeypatch.setattr(query_plans, "find_sources", None)
    df = spark.read.parquet(source)
    before = identify(df)
    assert "could not be inspected" in before.doubt
    assert before.digest != identify(df).digest and before.is_current(df)
    os.utime(f"{source}/a file.parquet", (1, 1))
    assert not before.is_current(df)
    assert before.digest != identify(df).digest


def test_files_on_other_file_systems_are_checked_through_hadoop(spark, source, monkeypatch):
    monkeypatch.setattr(fingerprint, "_is_local", lambda uri: False)
    file = f"{source}/a file.parquet"
    before = identify(spark.read.parquet(source))
    assert (before.doubt, before.digest) == (None, identify(spark.read.parquet(source)).digest)
    os.utime(file, ns=(1, os.stat(file).st_mtime_ns))
    assert before.digest == identify(spark.read.parquet(source)).digest
    os.utime(file, (1, 1))
    assert before.digest != identify(spark.read.parquet(source)).digest
