"""What a `train` handler might do with the arrays that it gets, by accident or because of data."""

import sys

import numpy as np
from flower.app.flower_app import adding, arrays_in, record, replying
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

SECRET = "patient 4711"


class Unprintable(Exception):
    @property
    def __notes__(self):
        sys.exit(SECRET)


def start():
    weights = np.random.default_rng(0).normal(0, 0.1, (40, 50)).astype(np.float32)
    return {
        "weight": weights,
        "scale": np.float32(0.5),
        "bn.running_mean": np.zeros(3, np.float32),
        "bn.running_var": np.ones(3, np.float32),
        "bn.num_batches_tracked": np.int64(3),
        "mask": np.array([True, False]),
    }


def changing(name, change):
    def handler(message, context):
        arrays = arrays_in(message.content["arrays"])
        arrays[name] = change(arrays[name])
        return replying(message, arrays)

    return handler


def raising(error):
    def handler(message, context):
        raise error

    return handler


def with_more_records(message, context):
    reply = adding(0.001)(message, context)
    reply.content["arrays"]["rows"] = Array(np.arange(9.0))
    reply.content["gradients"] = record(rows=np.arange(9.0))
    reply.content["notes"] = ConfigRecord({"who": SECRET})
    reply.content["fl-dp"] = ConfigRecord({"within_bound": True, "seal": SECRET})
    reply.content["metrics"] = MetricRecord({"num-examples": 4711, SECRET: 1})
    return reply


def moving_the_start(message, context):
    """Its update looks like zero to a mod that reads the message only afterwards."""
    arrays = message.content["arrays"]
    arrays["weight"].data = Array(arrays["weight"].numpy() + 1000).data
    arrays["bn.num_batches_tracked"] = Array(np.array(4711))
    return Message(message.content, reply_to=message)


def marking_the_message(message, context):
    message.metadata.group_id, message.metadata.ttl = SECRET, 4711
    message.metadata.message_type = "train.secret"
    message.content["config"]["server-round"] = 4711
    return adding(0.001)(message, context)


def emptying_the_message(message, context):
    arrays = message.content.pop("arrays").to_numpy_ndarrays(keep_input=False)
    context.state.clear()
    return Message(RecordDict({"own": ArrayRecord([a + 1 for a in arrays])}), reply_to=message)


def changing_the_context(message, context):
    context.run_config["lr"], context.node_config["partition-id"] = 0.1, 4711
    context.run_id = context.node_id = 4711
    return adding(0.001)(message, context)


def losing_the_state(message, context):
    context.state = None
    return adding(1)(message, context)


def damaging_an_array(message, context):
    reply = adding(1)(message, context)
    reply.content["arrays"]["weight"].data = SECRET.encode()
    return reply


# Each of these counts as a zero update.
FAILING = {
    "nan": changing("weight", lambda w: np.where(w > 0.2, np.nan, w + 1)),
    "infinite": changing("scale", lambda s: np.float32(np.inf)),
    "nan_statistic": changing("bn.running_mean", lambda m: m + np.nan),
    "beyond_float32": changing("weight", lambda w: w.astype(np.float64) + 1e300),
    "other_shape": changing("weight", lambda w: w[:7] + 1),
    "transposed": changing("weight", lambda w: w.T + 1),
    "complex": changing("weight", lambda w: w + 1j),
    "text": changing("scale", lambda s: np.array(SECRET)),
    "other_names": lambda message, context: replying(message, {"module.scale": np.float32(9)}),
    "damaged_array": damaging_an_array,
    "no_state": losing_the_state,
    "no_arrays": lambda message, context: Message(RecordDict(), reply_to=message),
    "no_reply": lambda message, context: None,
    "error_reply": lambda message, context: Message(Error(4711, SECRET), reply_to=message),
    "exception": raising(ValueError(SECRET)),
    "out_of_memory": raising(MemoryError(SECRET)),
    "interrupt": raising(KeyboardInterrupt(SECRET)),
    "unprintable": raising(Unprintable()),
    "exit": lambda message, context: sys.exit(SECRET),
    "counter": changing("bn.num_batches_tracked", lambda n: n + 4711),
    "flags": changing("mask", lambda mask: np.float32([4711, 0])),
}
HANDLERS = FAILING | {
    "nothing": adding(0),
    "missing_arrays": lambda message, context: replying(message, {"scale": np.float32(9)}),
    "short_list": lambda message, context: replying(message, {"0": np.full((40, 50), 9.0)}),
    "small": adding(0.001),
    "huge": adding(1e30),
    "huge_downwards": adding(-1e30),
    "huge_scalar": changing("scale", lambda s: s + 4711),
    "huge_buffer": changing("bn.running_var", lambda v: v + 4711),
    "negative_variance": changing("bn.running_var", lambda v: v - 4711),
    "huge_mean": changing("bn.running_mean", lambda m: m - 1e30),
    "subnormal": adding(1e-42),
    "float64": changing("weight", lambda w: w.astype(np.float64) + 1),
    "integers": changing("weight", lambda w: np.ones(w.shape, np.int16)),
    "fortran_order": changing("weight", lambda w: np.asfortranarray(w + 1)),
    "more_records": with_more_records,
    "moves_the_start": moving_the_start,
    "marks_the_message": marking_the_message,
    "changes_the_context": changing_the_context,
    "empties_the_message": emptying_the_message,
}
