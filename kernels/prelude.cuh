// The names that the generated headers build on.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned int;
using u64 = unsigned long long;
using usize = unsigned long long;
using isize = long long;

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__

// NVRTC has no standard library.
#define OFFSET_OF(type, field) __INTADDR__(&static_cast<type*>(nullptr)->field)
template <class A, class B>
struct IsSame {
    enum { YES = false };
};
template <class A>
struct IsSame<A, A> {
    enum { YES = true };
};
