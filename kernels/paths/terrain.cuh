// The frame as a graph. Mirrors src/stages/paths/terrain.rs, bit for bit.
#pragma once

#include "paths/search.cuh"

constexpr int WAYS = 8;
constexpr double DIAGONAL = 1.4142135623730951;

struct Terrain {
    const float* costs;
    int width, height;

    DEVICE u32 first_arc(u32 pixel) const { return pixel * WAYS; }

    // Ways are in raster order. One that leaves the frame leads back to `pixel`.
    DEVICE u32 neighbour(u32 pixel, int way) const {
        int place = way + (way >= WAYS / 2);
        u32 x = pixel % width + place % 3 - 1, y = pixel / width + place / 3 - 1;
        return x < width && y < height ? y * width + x : pixel;
    }

    // NaN at a wall. A step always adds something, so that a path can be traced back across free ground.
    DEVICE double after_step(double distance, u32 from, u32 to, int way) const {
        constexpr u32 DIAGONAL_WAYS = 0b10100101;
        double half_length = DIAGONAL_WAYS >> way & 1 ? DIAGONAL / 2 : 0.5;
        double sum = distance + __dmul_rn(half_length, double(costs[from]) + costs[to]);
        return sum == distance ? __longlong_as_double(__double_as_longlong(sum) + 1) : sum;
    }

    DEVICE Reached follow(u32 arc, double distance) const {
        u32 from = arc / WAYS, to = neighbour(from, arc % WAYS);
        return {to, after_step(distance, from, to, arc % WAYS)};
    }
};
