"""An adaptive-optics controller whose gain and matrix change while it runs.

A wavefront sensor measures 1,024 slopes. A 2 MiB matrix turns them into errors of a mirror's 512
actuators, and a leaky integrator turns those into the next command. The telescope is simulated.

It needs Numba, even without a GPU: interpreted, the step is too slow.
"""

import time

import numpy as np

import gapless as gl

SLOPES, ACTUATORS, FRAMES = 1024, 512, 200
# Each actuator's sum is cut into bands, so that 16,384 threads share the matrix.
BANDS = 32
BAND = SLOPES // BANDS


def control(slopes, command, matrix, sums, total, gain, leak):
    for task in gl.spread(BANDS * ACTUATORS):
        band, i = task // ACTUATORS, task % ACTUATORS
        part = np.float32(0)
        for k in range(BAND):
            j = band * BAND + k
            part += matrix[j, i] * slopes[j]  # neighbouring threads read neighbouring elements
        sums[band, i] = part
    gl.barrier()
    for i in gl.spread(ACTUATORS):
        error = np.float32(0)
        for band in range(BANDS):
            error += sums[band, i]
        total[i] = leak * total[i] + gain * error
        command[i] = total[i]


class Telescope:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.response = self.rng.standard_normal((ACTUATORS, SLOPES), "f4")
        self.turbulence = self.rng.standard_normal(ACTUATORS, "f4")

    def calibrate(self, noise):
        """Return the control matrix that a measurement of the response gives."""
        measured = self.response + noise * self.rng.standard_normal(self.response.shape, "f4")
        return np.linalg.solve(measured @ measured.T, measured).T

    def sense(self, command):
        """Let the air move, and return the wavefront's remaining error and its slopes."""
        self.turbulence += 0.02 * self.rng.standard_normal(ACTUATORS, "f4")
        residual = self.turbulence - command
        return residual.std(), residual @ self.response


def run(label, telescope, kernel, command):
    errors, seconds = [], []
    for _ in range(FRAMES):
        error, slopes = telescope.sense(command)
        start = time.perf_counter()
        kernel(slopes, out=command)
        seconds.append(time.perf_counter() - start)
        errors.append(error)
    settled = np.mean(errors[FRAMES // 2 :])
    print(f"{label:<14} residual {settled:.3f}, median latency {np.median(seconds) * 1e6:.1f} µs")


def main():
    telescope, command = Telescope(), np.zeros(ACTUATORS, "f4")
    state = {
        "matrix": telescope.calibrate(noise=1.0),
        "sums": np.zeros((BANDS, ACTUATORS), "f4"),
        "total": np.zeros(ACTUATORS, "f4"),
        "gain": np.float32(0.1),
        "leak": np.float32(0.999),
    }
    inputs, outputs = gl.Spec(SLOPES, "f4"), gl.Spec(ACTUATORS, "f4")
    with gl.Persistent(control, inputs=inputs, outputs=outputs, state=state, blocks=64) as kernel:
        run("cautious", telescope, kernel, command)
        kernel.set(gain=0.5)
        run("higher gain", telescope, kernel, command)
        kernel.set(gain=0.9, matrix=telescope.calibrate(noise=0.01))
        run("better matrix", telescope, kernel, command)
        assert np.array_equal(kernel.get("total"), command)


if __name__ == "__main__":
    main()
