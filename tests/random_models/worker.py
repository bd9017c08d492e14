"""Judges in a child process, since onnxruntime may crash or hang on an odd model."""

import logging
import multiprocessing
import warnings

from .judge import MODES, RUNNING_ORIGINAL, Finding, Verdict, judge, optimize

STARTING = "starting"


def serve(connection):
    # The verdict already holds what gerewrite warns of.
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    while True:
        try:
            arguments = connection.recv()
        except EOFError:
            return
        connection.send(judge(*arguments, announce=lambda *activity: connection.send(activity)))


class Worker:
    def __init__(self, patience=60):
        self.patience = patience  # Seconds that one activity may take.
        self.process = None
        self.connection = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=[far_end], daemon=True)
        self.process.start()
        far_end.close()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None

    def judge(self, case, modes=MODES, passes=(), optimizer=optimize):
        if not self.process:
            self.start()
        self.connection.send((case, modes, passes, optimizer))
        mode, activity = "", STARTING
        while self.connection.poll(self.patience):
            try:
                message = self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join()
                return self.give_up("crash", mode, activity, f"exit code {self.process.exitcode}")
            if isinstance(message, Verdict):
                return message
            mode, activity = message
        return self.give_up("hang", mode, activity, f"no answer in {self.patience} s")

    def give_up(self, kind, mode, activity, symptom):
        self.stop()
        detail = f"{symptom} while {activity}"
        if activity == STARTING:
            raise RuntimeError(detail)
        if activity == RUNNING_ORIGINAL:
            return Verdict(skipped=f"{kind}: {detail}")
        return Verdict([Finding(kind, mode, detail)])
