"""The forward model of outside_program.yaml: the height of a ball that is thrown vertically, with air drag."""

import sys

with open(sys.argv[1]) as unknowns:
    speed, drag = map(float, unknowns)

height, step = 0.0, 0.002
with open(sys.argv[2], "w") as prediction:
    for _ in range(8):
        for _ in range(250):
            speed -= step * (9.81 + drag * speed * abs(speed))
            height += step * speed
        print(f"{height:.6g}", file=prediction)
