// Simulated movers. See src/stages/ops/inject. They touch too few pixels for traffic to matter.
#include "distortion.cuh"
#include "generated/inject.cuh"
#include "random.cuh"

DEVICE bool follows_shift(const InjectionParams& params) { return params.star_sigma == 0; }

// The columns from `x` to before `z` and the rows from `y` to before `w`, in the frame or not.
DEVICE int4 drawn_square(const MoverPosition& mover) {
    float x = mover.centre[0], y = mover.centre[1], reach = DRAWN_SIGMAS * mover.sigma;
    return {int(ceilf(x - reach)), int(ceilf(y - reach)), int(ceilf(x + reach)), int(ceilf(y + reach))};
}

DEVICE bool covers(const MoverPosition& mover, int column, int row) {
    int4 around = drawn_square(mover);
    return column >= around.x && row >= around.y && column < around.z && row < around.w;
}

DEVICE float brightness(const MoverPosition& mover, int column, int row) {
    return mover.peak * expf(-0.5f * (square(column - mover.centre[0]) + square(row - mover.centre[1])) /
                             square(mover.sigma));
}

DEVICE double pose_offset(const InjectKernelArgs& stage, const CudaFrame& frame, int axis) {
    return follows_shift(stage.params) ? frame.state->pose[axis] : 0;
}

DEVICE double2 position_at(const InjectKernelArgs& stage, const CudaFrame& frame, const InjectedMover& mover,
                           double age) {
    double x = mover.start[0] + age * mover.velocity[0] + pose_offset(stage, frame, 0),
           y = mover.start[1] + age * mover.velocity[1] + pose_offset(stage, frame, 1);
    float2 clamped = {clamp(float(x), 0.f, float(frame.width)), clamp(float(y), 0.f, float(frame.height))};
    float2 distorted = follows_shift(stage.params)
                           ? source_of(frame, WarpDirection::Undistort, clamped.x, clamped.y)
                           : clamped;
    return {x + (distorted.x - clamped.x), y + (distorted.y - clamped.y)};
}

DEVICE InjectedMover random_mover(const InjectKernelArgs& stage, const CudaFrame& frame, u32 number) {
    usize index = frame.state->params.index;
    uint4 words = philox(stage.params.seed, {number, INJECT_STREAM, u32(index), u32(index >> 32)});
    double speed = stage.params.speeds[0] + unit(words.z) * (stage.params.speeds[1] - stage.params.speeds[0]),
           sin, cos;
    sincospi(2. * unit(words.w), &sin, &cos);
    InjectedMover mover = {{}, {speed * cos, speed * sin}, frame.state->params.moment, index + 1};
    double margin = EDGE_MARGIN_SHARE * min(frame.width, frame.height);
    for (int axis = 0; axis < 2; axis++) {
        double extent = fmax((axis ? frame.height : frame.width) - 1 - 2 * margin, 0.);
        double travel = fmin(fmax(mover.velocity[axis] * stage.params.life, -extent), extent);
        mover.start[axis] = margin + (extent - fabs(travel)) * unit(axis ? words.y : words.x) -
                            fmin(travel, 0.) - pose_offset(stage, frame, axis);
    }
    return mover;
}

// One thread per mover.
KERNEL inject_advance(CudaFrame frame, InjectKernelArgs stage) {
    wait_for_previous_kernel();
    u32 number = global_thread();
    if (is_halted(frame) || number >= stage.count) return;
    InjectedMover& mover = stage.movers[number];
    double age = frame.state->params.moment - mover.start_time;
    if (mover.batch == 0 || !(age >= 0 && age < stage.params.life))
        mover = random_mover(stage, frame, number), age = 0;
    double2 centre = position_at(stage, frame, mover, age);
    float sigma = follows_shift(stage.params) ? frame.state->star_sigma : stage.params.star_sigma;
    float peak = stage.params.snr * frame.state->noise / (sigma * sqrtf(PI));
    stage.positions[number] = {{float(centre.x), float(centre.y)},
                               {float(mover.velocity[0]), float(mover.velocity[1])},
                               peak,
                               sigma,
                               u32(mover.batch)};
}

// One thread per mover.
KERNEL inject_rebase(CudaFrame frame, InjectKernelArgs stage) {
    wait_for_previous_kernel();
    u32 number = global_thread();
    if (is_halted(frame) || number >= stage.count) return;
    InjectedMover& mover = stage.movers[number];
    double age = frame.state->params.moment - mover.start_time;
    double2 now = position_at(stage, frame, mover, age), next = position_at(stage, frame, mover, age + 1);
    mover.velocity[0] = next.x - now.x, mover.velocity[1] = next.y - now.y;
    for (int axis = 0; axis < 2; axis++)
        mover.start[axis] =
            (axis ? now.y : now.x) - pose_offset(stage, frame, axis) - age * mover.velocity[axis];
}

// One block per mover. Where movers overlap, the first one's block adds them all, in order.
KERNEL inject_draw(CudaFrame frame, InjectKernelArgs stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    int4 around = drawn_square(stage.positions[blockIdx.x]);
    int left = max(around.x, 0), top = max(around.y, 0);
    int width = clamp(around.z, 0, frame.width) - left, height = clamp(around.w, 0, frame.height) - top;
    if (width <= 0 || height <= 0) return;
    for (int n = threadIdx.x; n < width * height; n += THREADS) {
        int x = left + n % width, y = top + n / width;
        u32 other = 0;
        while (other < blockIdx.x && !covers(stage.positions[other], x, y)) other++;
        if (other < blockIdx.x) continue;
        float value = frame.image[y * frame.width + x];
        for (; other < stage.count; other++) {
            if (covers(stage.positions[other], x, y)) value += brightness(stage.positions[other], x, y);
        }
        frame.image[y * frame.width + x] = value;
    }
}
