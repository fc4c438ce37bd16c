// The two ends of a frame's passage: from a slot's raw samples, and back to its results.
#include "common.cuh"

enum Sample : int { U8, U16, I16_BIG_ENDIAN, F32, F32_BIG_ENDIAN };

// Samples of a group: one load, and one 16-byte store.
constexpr int PACKED = 4;
// Pixels per thread.
constexpr int ARRIVING = 16;

struct Arrival {
    Cue cue;
    const void* raw;
    int pixels;
    Sample sample;
    float scale, zero;
    int blank;
};

DEVICE float physical(const Arrival& arrival, float stored) {
    float value = __fadd_rn(arrival.zero, __fmul_rn(arrival.scale, stored));
    return isfinite(value) ? value : blank();
}

DEVICE float physical(const Arrival& arrival, int stored) {
    return stored == arrival.blank ? blank() : physical(arrival, float(stored));
}

// The arena pads both planes, so that the last group can be read and written whole.
template <class Packed, class Decode>
DEVICE void convert(const Frame& frame, const Arrival& arrival, Decode decode) {
    constexpr int GROUPS = ARRIVING / PACKED;
    int first = blockIdx.x * THREADS * GROUPS + threadIdx.x, last = (arrival.pixels - 1) / PACKED;
    Packed stored[GROUPS];
    for (int n = 0; n < GROUPS; n++)
        stored[n] = __ldcs(static_cast<const Packed*>(arrival.raw) + min(first + n * THREADS, last));
    // A halted line keeps its frame and its cue, for the host to look at.
    if (!arrival.cue.resume && frame.halted()) return;
    if (first == 0) {
        frame.state->cue = arrival.cue;
        frame.state->peaks = 0;
        if (arrival.cue.resume) frame.state->verdict = CLEAR;
    }
    auto value = [&](auto sample) { return physical(arrival, decode(sample)); };
#pragma unroll
    for (int n = 0; n < GROUPS; n++) {
        if (first + n * THREADS > last) break;
        reinterpret_cast<float4*>(frame.arrived)[first + n * THREADS] = {
            value(stored[n].x), value(stored[n].y), value(stored[n].z), value(stored[n].w)};
    }
}

// One thread per ARRIVING pixels. Reads 1 to 4 bytes and writes 4 per pixel. It runs outside the
// graph, since its arguments change with every frame.
KERNEL frame_arrive(Frame frame, Arrival arrival) {
    auto same = [](auto sample) { return +sample; };
    switch (arrival.sample) {
        case U8: return convert<uchar4>(frame, arrival, same);
        case U16: return convert<ushort4>(frame, arrival, same);
        case I16_BIG_ENDIAN:
            return convert<ushort4>(frame, arrival, [](u16 s) { return int(short(s << 8 | s >> 8)); });
        case F32: return convert<float4>(frame, arrival, same);
        default:
            return convert<uint4>(frame, arrival,
                                  [](u32 s) { return __uint_as_float(__byte_perm(s, 0, 0x0123)); });
    }
}

struct Copy {
    const uint4* from;
    uint4* into;
    usize words;
};

// One thread per four words. Reads and writes each once.
KERNEL frame_copy(Frame frame, Copy copy) {
    usize group = global_thread();
    if (4 * group < copy.words) copy.into[group] = copy.from[group];
}
