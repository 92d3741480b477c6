import time


def wait():
    time.sleep(0.001)


def words():
    for word in "abc":
        wait()
        yield word
