// The IR's scalar instructions, with the bits that `kernels/cpu/src/scalar` defines. The
// elementary functions follow that code operation by operation, each rounded separately.

namespace elementary {

constexpr double TWO_TO_52 = 4503599627370496.0;
constexpr double LOG2_E = 1.4426950408889634;
constexpr double LN_2_HIGH = 0x1.62e42feep-1;
constexpr double LN_2_LOW = 1.9082149292705877e-10;

DEVICE double from_bits(u64 bits) { return __longlong_as_double((long long)bits); }
DEVICE u64 to_bits(double x) { return u64(__double_as_longlong(x)); }
DEVICE double clamp(double x, double low, double high) { return x < low ? low : x > high ? high : x; }
DEVICE double two_to(double k) { return from_bits(to_bits(k + (TWO_TO_52 + 1023.0)) << 52); }
DEVICE double round_small(double x) { return x + 1.5 * TWO_TO_52 - 1.5 * TWO_TO_52; }

DEVICE constexpr double factorial(int n) { return n == 0 ? 1.0 : n * factorial(n - 1); }

template <int TERMS, int I = 0>
DEVICE double exp_series(double x) {
  constexpr double term = 1.0 / factorial(I + 1);
  if constexpr (I + 1 == TERMS) return term;
  else return exp_series<TERMS, I + 1>(x) * x + term;
}

template <int TERMS, int I = 0>
DEVICE double log_series(double x) {
  constexpr double term = 2.0 / (2 * I + 1);
  if constexpr (I + 1 == TERMS) return term;
  else return log_series<TERMS, I + 1>(x) * x + term;
}

// An integer `k` and a small result `p` with exp(x) = 2^k (1 + p).
template <int TERMS>
DEVICE double split_exp(double x, double& k) {
  k = round_small(x * LOG2_E);
  double r = x - k * LN_2_HIGH - k * LN_2_LOW;
  return r * exp_series<TERMS>(r);
}

OUTLINED double exponential(double x) {
  double k, p = split_exp<13>(clamp(x, -750.0, 750.0), k);
  double half = round_small(k * 0.5);
  return (1.0 + p) * two_to(half) * two_to(k - half);
}

DEVICE double sigmoid(double x) {
  double decay = exponential(-fabs(x));
  return (x < 0.0 ? decay : 1.0) / (decay + 1.0);
}

OUTLINED float exponential(float x) {
  double power = clamp(x, -110.0, 90.0) * LOG2_E, k = power + 1.5 * TWO_TO_52;
  double r = power - (k - 1.5 * TWO_TO_52), square = r * r;
  double even = 360.87417133407075 + 17.333958752052695 * square, odd = r * (125.06945696604735 + square);
  return float(from_bits(to_bits(even + odd) + (to_bits(k) << 52)) / (even - odd));
}

DEVICE float sigmoid(float x) {
  constexpr float UNIT = 0x1p-40f, ROUNDER = (3 << 22) + 127 - 40;
  x = x < -110.0f ? -110.0f : x > 20.0f ? 20.0f : x;
  float rounded = ROUNDER - x * float(LOG2_E), minus_k = ROUNDER - rounded;
  float power = __uint_as_float(__float_as_uint(rounded) << 23);
  float r = minus_k * 0.69314575f - x + minus_k * 1.4286068e-6f;
  float sum = (((0.0013814553f * r + 0.008368736f) * r + 0.04166839f) * r + 0.16666521f) * r + 0.49999994f;
  float p = r + r * r * sum;
  return UNIT / (power * p + (power < UNIT ? power : UNIT) + (power > UNIT ? power : UNIT));
}

template <int TERMS>
OUTLINED double hyperbolic_tangent(double x) {
  double k, p = split_exp<TERMS>(clamp(2.0 * fabs(x), 0.0, 44.0), k);
  double exp_minus_one = two_to(k) * p + (two_to(k) - 1.0);
  return copysign(exp_minus_one / (exp_minus_one + 2.0), x);
}

template <int TERMS>
OUTLINED double logarithm(double x) {
  constexpr u64 ONE = 0x3FF0000000000000, ROOT_OF_HALF = 0x3FE6A09E667F3BCD, INFINITE = 0x7FF0000000000000;
  if (x == 0.0) return -from_bits(INFINITE);
  if (x < 0.0) return from_bits(0x7FF8000000000000);
  if (!(x < from_bits(INFINITE))) return x;
  bool subnormal = x < 0x1p-1022;
  u64 shifted = to_bits(subnormal ? x * TWO_TO_52 : x) + (ONE - ROOT_OF_HALF);
  double k = from_bits(to_bits(TWO_TO_52) | shifted >> 52) - (TWO_TO_52 + (subnormal ? 1075.0 : 1023.0));
  double m = from_bits((shifted & 0xFFFFFFFFFFFFF) + ROOT_OF_HALF);
  double s = (m - 1.0) / (m + 1.0);
  return k * LN_2_HIGH + (s * log_series<TERMS>(s * s) + k * LN_2_LOW);
}

// The series in r * r of cos(r) from N = 0, and of sin(r) / r from N = 1.
template <int TERMS, int N>
DEVICE double sine_series(double x) {
  constexpr double term = (N % 4 < 2 ? 1.0 : -1.0) / factorial(N);
  if constexpr (N / 2 + 1 == TERMS) return term;
  else return sine_series<TERMS, N + 2>(x) * x + term;
}

// The high word of a 128-bit product.
DEVICE u64 high_product(u64 a, u64 b) {
  u64 first = (a >> 32) * u32(b) + (u64(u32(a)) * u32(b) >> 32), second = u32(a) * (b >> 32) + u32(first);
  return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32);
}

// What is left of a large angle after `turned` quarter turns.
DEVICE double reduce_large(double x, u64& turned) {
  static const u64 TWO_OVER_PI[20] = {
      0x0000000000000000, 0xA2F9836E4E441529, 0xFC2757D1F534DDC0, 0xDB6295993C439041, 0xFE5163ABDEBBC561,
      0xB7246E3A424DD2E0, 0x06492EEA09D1921C, 0xFE1DEB1CB129A73E, 0xE88235F52EBB4484, 0xE99C7026B45F7E41,
      0x3991D639835339F4, 0x9C845F8BBDF9283B, 0x1FF897FFDE05980F, 0xEF2F118B5A0A6D1F, 0x6D367ECF27CB09B7,
      0x4F463F669E5FEA2D, 0x7527BAC7EBE5F17B, 0x3D0739F78A5292EA, 0x6BFB5FB11F8D5D08, 0x56033046FC7B6BAB,
  };
  u64 mantissa = (to_bits(x) & 0xFFFFFFFFFFFFF) | u64(1) << 52, words[3];
  u32 first_bit = u32(to_bits(fabs(x)) >> 52) - 1013, shift = first_bit % 64;
#pragma unroll
  for (u32 i = 0; i < 3; i++) {
    words[i] = TWO_OVER_PI[first_bit / 64 + i] << shift | TWO_OVER_PI[first_bit / 64 + i + 1] >> 1 >> (63 - shift);
  }
  u64 middle = mantissa * words[1], low = middle + high_product(mantissa, words[2]);
  u64 high = mantissa * words[0] + high_product(mantissa, words[1]) + (low < middle);
  turned = (high + (u64(1) << 61)) >> 62;
  double fraction = double(int(u32(high >> 30))) * 0x1p32 + double(u32(high << 2 | low >> 62));
  fraction = (fraction * 0x1p32 + double(u32(low >> 30))) * 0x1p32 + double(u32(low << 2));
  double r = fraction * (1.5707963267948966 * 0x1p-128);
  if (x < 0.0) turned = 0 - turned;
  return x < 0.0 ? -r : r;
}

// sin(x + quarters * pi / 2).
template <int TERMS>
OUTLINED double sine(double x, u64 quarters) {
  double k = round_small(x * 0.6366197723675814);
  double r = x - k * 1.5707963267341256 - k * 6.077100506303966e-11 - k * 2.0222662487111665e-21 - k * 8.4784276603689e-32;
  u64 turned = to_bits(k + 1.5 * TWO_TO_52);
  if (fabs(x) >= 0x1p20 && fabs(x) <= 0x1.fffffffffffffp1023) r = reduce_large(x, turned);
  u64 quadrant = turned + quarters;
  double value = quadrant & 1 ? sine_series<TERMS, 0>(r * r) : r * sine_series<TERMS, 1>(r * r);
  return from_bits(to_bits(value) ^ quadrant >> 1 << 63);
}

}  // namespace elementary

// `src/ops/names.rs` says which instruction each one is.
namespace op {

template <class X> DEVICE X Neg(X x) { return -x; }
DEVICE int Neg(int x) { return int(0u - u32(x)); }
DEVICE float Abs(float x) { return fabsf(x); }
DEVICE double Abs(double x) { return fabs(x); }
DEVICE int Abs(int x) { return x < 0 ? Neg(x) : x; }
DEVICE float Sqrt(float x) { return sqrtf(x); }
DEVICE double Sqrt(double x) { return sqrt(x); }
DEVICE float Floor(float x) { return floorf(x); }
DEVICE double Floor(double x) { return floor(x); }
DEVICE float Round(float x) { return rintf(x); }
DEVICE double Round(double x) { return rint(x); }
template <class X> DEVICE X Exp(X x) { return elementary::exponential(x); }
template <class X> DEVICE X Sigmoid(X x) { return elementary::sigmoid(x); }
template <class X> DEVICE X Log(X x) { return X(elementary::logarithm<sizeof(X) == 8 ? 11 : 6>(x)); }
template <class X> DEVICE X Tanh(X x) { return X(elementary::hyperbolic_tangent<sizeof(X) == 8 ? 13 : 8>(x)); }
template <class X> DEVICE X Sin(X x) { return X(elementary::sine<sizeof(X) == 8 ? 9 : 6>(x, 0)); }
template <class X> DEVICE X Cos(X x) { return X(elementary::sine<sizeof(X) == 8 ? 9 : 6>(x, 1)); }

template <class X> DEVICE X Add(X a, X b) { return add(a, b); }
template <class X> DEVICE X Sub(X a, X b) { return a - b; }
DEVICE int Sub(int a, int b) { return int(u32(a) - u32(b)); }
template <class X> DEVICE X Mul(X a, X b) { return a * b; }
DEVICE int Mul(int a, int b) { return int(u32(a) * u32(b)); }
template <class X> DEVICE X Div(X a, X b) { return a / b; }
DEVICE int Div(int a, int b) { return b == 0 ? 0 : b == -1 ? Neg(a) : a / b; }
DEVICE float Rem(float a, float b) { return fmodf(a, b); }
DEVICE double Rem(double a, double b) { return fmod(a, b); }
DEVICE int Rem(int a, int b) { return b == 0 || b == -1 ? 0 : a % b; }
template <class X> DEVICE X Max(X a, X b) { return a > b || a != a ? a : b; }
template <class X> DEVICE X Min(X a, X b) { return a < b || a != a ? a : b; }
template <class X> DEVICE float Eq(X a, X b) { return Bool::decode(a == b); }
template <class X> DEVICE float Ne(X a, X b) { return Bool::decode(a != b); }
template <class X> DEVICE float Lt(X a, X b) { return Bool::decode(a < b); }
template <class X> DEVICE float Le(X a, X b) { return Bool::decode(a <= b); }

}  // namespace op
