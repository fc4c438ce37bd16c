// Uniform and normal noise, and Poisson counts. See src/stages/ops/noise.
#include "elementwise.cuh"
#include "generated/noise.cuh"
#include "random.cuh"

DEVICE uint4 random_words(const NoiseKernelArgs& stage, const CudaFrame& frame, u32 counter, u32 round = 0) {
    usize index = frame.state->params.index;
    return philox(stage.seed, {counter, round << 2 | u32(stage.distribution), u32(index), u32(index >> 32)});
}

// Good to the last bit or two.
DEVICE float fast_sqrt(float value) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// The fast sine is good to 5e-7, but the fast logarithm would spoil the smallest radii.
DEVICE float2 normal_pair(u32 radial, u32 angular, float sigma) {
    float radius = sigma * fast_sqrt(-2 * logf((float(radial >> 1) + 0.5f) * 0x1p-31f)), sin, cos;
    __sincosf(2 * PI * (unit(angular) - 0.5f), &sin, &cos);
    return {radius * cos, radius * sin};
}

// One thread per four pixels. Reads and writes 4 bytes per pixel.
KERNEL noise_add(CudaFrame frame, NoiseKernelArgs stage) {
    wait_for_previous_kernel();
    add_to_four(frame, [&](int group) -> float4 {
        uint4 words = random_words(stage, frame, group);
        if (stage.distribution == NoiseDistribution::Uniform)
            return {unit(words.x), unit(words.y), unit(words.z), unit(words.w)};
        float2 first = normal_pair(words.x, words.y, stage.sigma),
               second = normal_pair(words.z, words.w, stage.sigma);
        return {first.x, first.y, second.x, second.y};
    });
}

DEVICE double open_unit(u32 word) { return (word + 0.5) * 0x1p-32; }

DEVICE double by_inversion(double mean, double share) {
    double count = 0;
    for (double probability = exp(-mean); share > probability; probability *= mean / ++count)
        share -= probability;
    return count;
}

DEVICE double poisson_probability(double count, double mean) {
    double next = count + 1, excess = next - mean, small = 1 / (next * next);
    double correction = (1. / 12 - (1. / 360 - small / 1260) * small) / next;
    return exp(excess - count * log1p(excess / mean) - correction) * rsqrt(6.283185307179586 * next);
}

// Negative when the attempt fails.
DEVICE double by_rejection(double mean, u32 first, u32 second) {
    double b = 0.931 + 2.53 * sqrt(mean), a = -0.059 + 0.02483 * b;
    double u = open_unit(first) - 0.5, v = open_unit(second), us = 0.5 - fabs(u);
    double count = floor((2 * a / us + b) * u + mean + 0.43);
    if (count < 0 || (us >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2))) return count;
    double height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (us * us) + b);
    return height <= poisson_probability(count, mean) ? count : -1;
}

// One thread per pixel. Bound by arithmetic in f64.
KERNEL noise_poisson(CudaFrame frame, NoiseKernelArgs stage) {
    wait_for_previous_kernel();
    int pixel = global_thread();
    if (is_halted(frame) || pixel >= frame.width * frame.height) return;
    double mean = frame.image[pixel], count = -1;
    if (!isfinite(mean)) {
        count = blank();
    } else if (mean < MIN_REJECTION_MEAN) {
        count = by_inversion(fmax(mean, 0.), open_unit(random_words(stage, frame, pixel).x));
    }
    for (int round = 0; count < 0 && round < int(MAX_REJECTION_ROUNDS); round++) {
        uint4 words = random_words(stage, frame, pixel, round);
        count = by_rejection(mean, words.x, words.y);
        if (count < 0) count = by_rejection(mean, words.z, words.w);
    }
    frame.image[pixel] = count < 0 ? mean : count;
}
