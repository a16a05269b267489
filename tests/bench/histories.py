"""Made-up results, in the benchmark's own form."""

import json
from datetime import datetime, timedelta, timezone

from noxyard.ort.bench.detail import BenchCase
from noxyard.ort.bench.history import History, ResultName, StoredRun

HEADER = (
    "engine,version,providers,device,precision,optimizer,io_binding,model_name,inputs,threads,"
    "batch_size,sequence_length,custom_layer_num,datetime,test_times,QPS,average_latency_ms,"
    "latency_variance,latency_90_percentile,latency_95_percentile,latency_99_percentile"
)
START = datetime(2025, 1, 1, 3, 0, tzinfo=timezone.utc)


def name(day):
    return ResultName.at(START + timedelta(days=day))


def case(model="bert", batch=1, length=32, provider="migraphx"):
    return BenchCase(
        model, batch, length, provider, "onnxruntime", "cuda", "fp16", "by_script", True, 1, 8, None
    )


def line(case, latency):
    model = '"' + case.model_name.replace('"', '""') + '"'
    return (
        f"onnxruntime,1.21.0,{case.providers},cuda,fp16,by_script,True,{model},1,8,"
        f"{case.batch_size},{case.sequence_length},,2025-01-01 03:00:00.123456,100,"
        f"{case.batch_size * 1000 / latency:.2f},{latency:.2f},0.01,"
        f"{latency * 1.02:.2f},{latency * 1.03:.2f},{latency * 1.05:.2f}"
    )


def text(latencies):
    return "\r\n".join([HEADER, *(line(*each) for each in latencies.items()), ""])


def write(folder, runs, first_day=0, hardware=None):
    """A file for each of `runs`, which are {case: latency}, one day apart."""
    folder.mkdir(parents=True, exist_ok=True)
    for day, latencies in enumerate(runs, first_day):
        (folder / name(day).file(".csv")).write_bytes(text(latencies).encode())
        if hardware:
            note = {"format": 1, "hardware": hardware}
            (folder / name(day).file(".json")).write_text(json.dumps(note))
    return folder


def in_memory(runs, accepted=()):
    return History([StoredRun(name(day), run, {}) for day, run in enumerate(runs)], set(accepted))


def noisy(random, cases, runs, noise=0.02):
    """`runs` runs of `cases` ({case: true latency}), rounded as the benchmark rounds them."""
    return [
        {case: round(level * random.gauss(1, noise), 2) for case, level in cases.items()}
        for _ in range(runs)
    ]


def grid(count):
    """`count` cases from 1 ms upward, two providers for each model and shape."""
    return {
        case(
            f"model-{i // 8}",
            (1, 32)[i // 4 % 2],
            (32, 384)[i // 2 % 2],
            ("migraphx", "rocm")[i % 2],
        ): 1 + i * 1.7
        for i in range(count)
    }
