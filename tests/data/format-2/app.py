import time


def wait():
    time.sleep(0.001)
