// Simulated movers. Mirrors src/stages/inject. They touch too few pixels for traffic to matter.
#include "distortion.cuh"
#include "random.cuh"

constexpr double EDGE_SHARE = 0.05;
constexpr float SPOT_REACH = 5;
constexpr u32 INJECT_STREAM = 3;

struct Rules {
    usize seed;
    double speeds[2], life;
    float snr, star_sigma;

    DEVICE bool placed() const { return star_sigma == 0; }
};

struct Mover {
    double start[2], velocity[2], born;
    usize batch;
};

struct Spot {
    float x, y, velocity[2], peak, sigma;
    u32 batch;

    // The columns from `x` to before `z` and the rows from `y` to before `w`, in the frame or not.
    DEVICE int4 square_around() const {
        float reach = SPOT_REACH * sigma;
        return {int(ceilf(x - reach)), int(ceilf(y - reach)), int(ceilf(x + reach)), int(ceilf(y + reach))};
    }

    DEVICE bool covers(int column, int row) const {
        int4 around = square_around();
        return column >= around.x && row >= around.y && column < around.z && row < around.w;
    }

    DEVICE float light(int column, int row) const {
        return peak * expf(-0.5f * (square(column - x) + square(row - y)) / square(sigma));
    }
};

struct Inject {
    Rules rules;
    Mover* movers;
    Spot* spots;
    u32 count;

    DEVICE double pose(const CudaFrame& frame, int axis) const {
        return rules.placed() ? frame.state->pose[axis] : 0;
    }

    DEVICE double2 place(const CudaFrame& frame, const Mover& mover, double age) const {
        double x = mover.start[0] + age * mover.velocity[0] + pose(frame, 0),
               y = mover.start[1] + age * mover.velocity[1] + pose(frame, 1);
        float2 near = {clamp(float(x), 0.f, float(frame.width)), clamp(float(y), 0.f, float(frame.height))};
        float2 is_distorted =
            rules.placed() ? source_of(frame, WarpDirection::Undistort, near.x, near.y) : near;
        return {x + (is_distorted.x - near.x), y + (is_distorted.y - near.y)};
    }

    DEVICE Mover random_mover(const CudaFrame& frame, u32 number) const {
        usize index = frame.state->params.index;
        uint4 words = philox(rules.seed, {number, INJECT_STREAM, u32(index), u32(index >> 32)});
        double speed = rules.speeds[0] + unit(words.z) * (rules.speeds[1] - rules.speeds[0]), sin, cos;
        sincospi(2. * unit(words.w), &sin, &cos);
        Mover mover = {{}, {speed * cos, speed * sin}, frame.state->params.moment, index + 1};
        double margin = EDGE_SHARE * min(frame.width, frame.height);
        for (int axis = 0; axis < 2; axis++) {
            double room = fmax((axis ? frame.height : frame.width) - 1 - 2 * margin, 0.);
            double travel = fmin(fmax(mover.velocity[axis] * rules.life, -room), room);
            mover.start[axis] = margin + (room - fabs(travel)) * unit(axis ? words.y : words.x) -
                                fmin(travel, 0.) - pose(frame, axis);
        }
        return mover;
    }
};

// One thread per mover.
KERNEL inject_advance(CudaFrame frame, Inject stage) {
    wait_for_previous_kernel();
    u32 number = global_thread();
    if (is_halted(frame) || number >= stage.count) return;
    Mover& mover = stage.movers[number];
    double age = frame.state->params.moment - mover.born;
    if (mover.batch == 0 || !(age >= 0 && age < stage.rules.life))
        mover = stage.random_mover(frame, number), age = 0;
    double2 place = stage.place(frame, mover, age);
    float sigma = stage.rules.placed() ? frame.state->star_sigma : stage.rules.star_sigma;
    float peak = stage.rules.snr * frame.state->noise / (sigma * sqrtf(PI));
    stage.spots[number] = {
        float(place.x), float(place.y), {float(mover.velocity[0]), float(mover.velocity[1])},
        peak,           sigma,          u32(mover.batch)};
}

// One thread per mover.
KERNEL inject_rebase(CudaFrame frame, Inject stage) {
    wait_for_previous_kernel();
    u32 number = global_thread();
    if (is_halted(frame) || number >= stage.count) return;
    Mover& mover = stage.movers[number];
    double age = frame.state->params.moment - mover.born;
    double2 now = stage.place(frame, mover, age), next = stage.place(frame, mover, age + 1);
    mover.velocity[0] = next.x - now.x, mover.velocity[1] = next.y - now.y;
    for (int axis = 0; axis < 2; axis++)
        mover.start[axis] = (axis ? now.y : now.x) - stage.pose(frame, axis) - age * mover.velocity[axis];
}

// One block per mover. Where spots overlap, the first one's block adds them all, in order.
KERNEL inject_draw(CudaFrame frame, Inject stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    int4 around = stage.spots[blockIdx.x].square_around();
    int left = max(around.x, 0), top = max(around.y, 0);
    int width = clamp(around.z, 0, frame.width) - left, height = clamp(around.w, 0, frame.height) - top;
    if (width <= 0 || height <= 0) return;
    for (int n = threadIdx.x; n < width * height; n += THREADS) {
        int x = left + n % width, y = top + n / width;
        u32 other = 0;
        while (other < blockIdx.x && !stage.spots[other].covers(x, y)) other++;
        if (other < blockIdx.x) continue;
        float value = frame.image[y * frame.width + x];
        for (; other < stage.count; other++) {
            if (stage.spots[other].covers(x, y)) value += stage.spots[other].light(x, y);
        }
        frame.image[y * frame.width + x] = value;
    }
}
