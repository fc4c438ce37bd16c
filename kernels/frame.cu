// The two ends of a frame's passage: from a slot's raw samples, and back to its results.
// Those run outside the graph, since their arguments change with every frame.
#include "common.cuh"

enum Sample : int { U8, U16, I16_BIG_ENDIAN, F32, F32_BIG_ENDIAN };

// Samples per thread: one load, and one 16-byte store.
constexpr int SAMPLES = 4;

struct Arrival {
    Cue cue;
    const void* raw;
    int pixels;
    Sample sample;
    float scale, zero;
    int blank;
};

// Mirrors `src/cutout.rs`.
constexpr int CUTOUT_SIDE = 16;
constexpr float CUTOUT_LEVELS = 8.0f;
struct Cutout {
    signed char levels[CUTOUT_SIDE][CUTOUT_SIDE];
};

struct Departure {
    State* state;  // followed by `limit` detections and `cutouts` cut-outs
    const float* last;
    float* image;
    u32 limit;
    u32 pixels;  // 0 when the image is not wanted
    u32 cutouts;
};

DEVICE float physical(const Arrival& arrival, float stored) {
    float value = __fadd_rn(arrival.zero, __fmul_rn(arrival.scale, stored));
    return isfinite(value) ? value : blank();
}

DEVICE float physical(const Arrival& arrival, int stored) {
    return stored == arrival.blank ? blank() : physical(arrival, float(stored));
}

template <class Packed, class Decode>
DEVICE float4 convert(const Arrival& arrival, int group, Decode decode) {
    Packed stored = static_cast<const Packed*>(arrival.raw)[group];
    auto value = [&](auto sample) { return physical(arrival, decode(sample)); };
    return {value(stored.x), value(stored.y), value(stored.z), value(stored.w)};
}

DEVICE float4 convert(const Arrival& arrival, int group) {
    auto widen = [](int sample) { return sample; };
    switch (arrival.sample) {
        case U8: return convert<uchar4>(arrival, group, widen);
        case U16: return convert<ushort4>(arrival, group, widen);
        case I16_BIG_ENDIAN:
            return convert<ushort4>(arrival, group, [](u16 s) { return int(short(s << 8 | s >> 8)); });
        case F32: return convert<float4>(arrival, group, [](float sample) { return sample; });
        default:
            return convert<uint4>(arrival, group,
                                  [](u32 s) { return __uint_as_float(__byte_perm(s, 0, 0x0123)); });
    }
}

// One thread per four pixels; the raw buffer is padded to a whole group. Reads 1 to 4 bytes and
// writes 4 per pixel. A halted line keeps its frame, for the host to look at.
KERNEL frame_arrive(Frame frame, Arrival arrival) {
    if (!arrival.cue.resume && frame.halted()) return;
    int group = global_thread(), first = group * SAMPLES, pixels = arrival.pixels;
    if (group == 0) {
        frame.state->cue = arrival.cue;
        frame.state->peaks = 0;
        if (arrival.cue.resume) frame.state->verdict = CLEAR;
    }
    if (first >= pixels) return;
    float4 values = convert(arrival, group);
    if (first + SAMPLES <= pixels) {
        reinterpret_cast<float4*>(frame.arrived)[group] = values;
    } else {
        frame.arrived[first] = values.x;
        if (first + 1 < pixels) frame.arrived[first + 1] = values.y;
        if (first + 2 < pixels) frame.arrived[first + 2] = values.z;
    }
}

DEVICE void cut_out_row(const Frame& frame, const Detection& found, int row, Cutout& cutout) {
    int left = floorf(found.x + 0.5f) - CUTOUT_SIDE / 2, top = floorf(found.y + 0.5f) - CUTOUT_SIDE / 2;
    for (int column = 0; column < CUTOUT_SIDE; column++) {
        float sigmas = frame.plane(frame.image).at_or_blank(left + column, top + row) / frame.state->noise;
        cutout.levels[row][column] =
            isnan(sigmas) ? -128 : rintf(clamp(CUTOUT_LEVELS * sigmas, -127.f, 127.f));
    }
}

// Any grid. Copies the results to the frame's slot, so that the next frame can start while they
// are downloaded. The frame is as `detect` left it.
KERNEL frame_depart(Frame frame, Departure departure) {
    u32 me = global_thread(), threads = gridDim.x * blockDim.x;
    if (me < sizeof(State) / 4)
        reinterpret_cast<u32*>(departure.state)[me] = reinterpret_cast<u32*>(frame.state)[me];
    Detection* list = reinterpret_cast<Detection*>(departure.state + 1);
    for (u32 n = me; n < min(frame.state->peaks, departure.limit); n += threads)
        list[n] = frame.detections[n];
    Cutout* cutouts = reinterpret_cast<Cutout*>(list + departure.limit);
    for (u32 n = me; n < min(frame.state->peaks, departure.cutouts) * CUTOUT_SIDE; n += threads)
        cut_out_row(frame, frame.detections[n / CUTOUT_SIDE], n % CUTOUT_SIDE, cutouts[n / CUTOUT_SIDE]);
    u32 groups = departure.pixels / SAMPLES;
    for (u32 n = me; n < groups; n += threads) {
        reinterpret_cast<float4*>(departure.image)[n] = reinterpret_cast<const float4*>(departure.last)[n];
    }
    if (u32 n = groups * SAMPLES + me; n < departure.pixels) departure.image[n] = departure.last[n];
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
