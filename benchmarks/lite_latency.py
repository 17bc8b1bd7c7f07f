"""Times a `.tflite` export on one thread, with LiteRT or tflite-runtime. Prints seconds as JSON.

python benchmarks/lite_latency.py model.tflite calls.json
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

try:
    from ai_edge_litert.interpreter import Interpreter
except ImportError:
    from tflite_runtime.interpreter import Interpreter

interpreter, medians = Interpreter(sys.argv[1], num_threads=1), {}
for name, (signature, calls) in json.loads(Path(sys.argv[2]).read_text()).items():
    runner, seconds = interpreter.get_signature_runner(signature), []
    for call in calls:
        inputs = {key: np.array(value, np.int32) for key, value in call.items()}
        start = time.perf_counter()
        runner(**inputs)
        seconds.append(time.perf_counter() - start)
    medians[name] = statistics.median(seconds)
print(json.dumps(medians))
