// Takes out the ghosts that a CCD's amplifiers leave in each other's parts of the frame.
//
// The amplifiers read from opposite corners at once, so a ghost is a faint mirror image. The numbers are the
// shares of the light that come from the left or right, from above or below, and from the far corner.

// A blank pixel leaves no ghost that could be known.
__device__ float light(float pixel) { return isnan(pixel) ? 0 : pixel; }

extern "C" __global__ void crosstalk(float* out, const float* in, int width, int height,
                                     const float* numbers) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    int mirror_x = width - 1 - x, mirror_y = height - 1 - y;
    float ghosts = numbers[0] * light(in[y * width + mirror_x]) +
                   numbers[1] * light(in[mirror_y * width + x]) +
                   numbers[2] * light(in[mirror_y * width + mirror_x]);
    out[y * width + x] = in[y * width + x] - ghosts;
}
