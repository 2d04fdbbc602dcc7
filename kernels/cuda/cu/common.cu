// Element types, and how kernels read and write them. Every kernel starts with this file.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 ALL_LANES = 0xFFFFFFFFu;
constexpr u32 NONE = 0xFFFFFFFFu;

// A thread owns runs of this many columns, so that a run of bits is a byte.
constexpr u32 RUN = 8;

DEVICE u32 thread_in_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }

// Division by a multiplication and a shift, after Granlund and Montgomery. If the kernel is compiled
// for its value (FIXED), the compiler does better.
template <bool FIXED>
struct DivisorOf {
  u32 value, magic, shift;

  DEVICE u32 divide(u32 n) const { return FIXED ? n / value : u32((u64(__umulhi(n, magic)) + n) >> shift); }
  DEVICE u32 remainder(u32 n) const { return n - divide(n) * value; }
  // Returns the remainder, and leaves the quotient in `n`.
  DEVICE u32 split(u32& n) const {
    u32 whole = n;
    n = divide(n);
    return FIXED ? whole % value : whole - n * value;
  }
};

typedef DivisorOf<false> Divisor;

// Each type has a `Stored` form in memory and a `Value` in registers, which holds it exactly.
// `from` is the IR's cast.

template <class T>
struct Plain {
  typedef T Stored;
  typedef T Value;
  static constexpr bool PACKED = false;
  static DEVICE T decode(T x) { return x; }
  static DEVICE T encode(T x) { return x; }
};

struct F32 : Plain<float> {
  template <class X>
  static DEVICE float from(X x) { return float(x); }
};

struct F64 : Plain<double> {
  template <class X>
  static DEVICE double from(X x) { return double(x); }
};

struct I32 : Plain<int> {
  static DEVICE int from(int x) { return x; }
  template <class X>
  static DEVICE int from(X x) {
    return x != x ? 0 : x >= X(2147483648.0) ? 2147483647 : x <= X(-2147483648.0) ? -2147483647 - 1 : int(x);
  }
};

// The integers of up to 8 bits. A negative code is in two's complement.
template <u32 WIDTH, int LEAST, int GREATEST>
struct Codes {
  typedef u8 Stored;
  typedef float Value;
  static constexpr u32 BITS = WIDTH;
  static constexpr int LOW = LEAST, HIGH = GREATEST;
  static constexpr bool PACKED = BITS < 8;
  // Of a field with zeros above it.
  static DEVICE int code(u32 field) { return LOW < 0 ? int(field << (32 - BITS)) >> (32 - BITS) : int(field); }
  static DEVICE float decode(u32 field) { return float(code(field)); }
  static DEVICE u8 encode(float x) { return u8(int(x) & ((1 << BITS) - 1)); }
  template <class X>
  static DEVICE float from(X x) { return x >= X(HIGH) ? float(HIGH) : x > X(LOW) ? float(int(x)) : x == x ? float(LOW) : 0.0f; }
};

struct Ternary : Codes<2, -1, 1> {};
struct I2 : Codes<2, -2, 1> {};
struct U2 : Codes<2, 0, 3> {};
struct I4 : Codes<4, -8, 7> {};
struct U4 : Codes<4, 0, 15> {};
struct I8 : Codes<8, -128, 127> {};
struct U8 : Codes<8, 0, 255> {};

// The odd one of the neighbours of an inexact `x`, from which a second rounding is still right.
DEVICE float narrow_to_odd(double x) {
  float nearest = float(x);
  if (double(nearest) == x || x != x) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - u32(fabs(double(nearest)) > fabs(x))) | 1);
}

template <class Self>
struct Half {
  typedef u16 Stored;
  typedef float Value;
  static constexpr bool PACKED = false;
  static DEVICE float from(float x) { return Self::decode(Self::encode(x)); }
  static DEVICE float from(double x) { return from(narrow_to_odd(x)); }
  static DEVICE float from(int x) { return from(double(x)); }
};

struct F16 : Half<F16> {
  static DEVICE float decode(u16 bits) { return widen_f16(bits); }
  static DEVICE u16 encode(float x) { return narrow_f16(x); }
};

struct BF16 : Half<BF16> {
  static DEVICE float decode(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  static DEVICE u16 encode(float x) {
#ifdef HAS_NARROW_BF16
    return narrow_bf16(x);
#else
    u32 bits = __float_as_uint(x);
    return x != x ? u16(0x7FFF) : u16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
  }
};

struct Bool {
  typedef u8 Stored;
  typedef float Value;
  static constexpr u32 BITS = 1;
  static constexpr bool PACKED = true;
  static DEVICE float decode(u32 bit) { return bit ? 1.0f : 0.0f; }
  static DEVICE u32 encode(float x) { return x != 0.0f; }
  template <class X>
  static DEVICE float from(X x) { return decode(x != X(0)); }
};

struct Bit {
  typedef u8 Stored;
  typedef float Value;
  static constexpr u32 BITS = 1;
  static constexpr bool PACKED = true;
  static DEVICE float decode(u32 bit) { return bit ? -1.0f : 1.0f; }
  static DEVICE u32 encode(float x) { return x < 0.0f; }
  template <class X>
  static DEVICE float from(X x) { return decode(x < X(0)); }
};

DEVICE u32 packed_row_bytes(u32 bits) { return (bits + 31) / 32 * 4; }

// What holds a run of packed elements.
template <u32 BITS> struct PackedRun { typedef u8 Word; };
template <> struct PackedRun<2> { typedef u16 Word; };
template <> struct PackedRun<4> { typedef u32 Word; };

// One element of a matrix.
template <class T>
DEVICE typename T::Value load(const void* data, u32 row, u32 column, u32 columns) {
  auto stored = static_cast<const typename T::Stored*>(data);
  if constexpr (T::PACKED) {
    u32 bit = column * T::BITS;
    return T::decode(stored[row * packed_row_bytes(columns * T::BITS) + bit / 8] >> bit % 8 & ((1 << T::BITS) - 1));
  } else {
    return T::decode(stored[row * columns + column]);
  }
}

template <class Stored>
struct alignas(sizeof(Stored) * RUN < 16 ? sizeof(Stored) * RUN : 16) Run {
  Stored at[RUN];
};

// The run that starts at `column`, a multiple of RUN. `WHOLE` promises that `columns` is one too,
// which allows vector loads. Values past the last column mean nothing.
template <class T, bool WHOLE>
DEVICE void load_run(const void* data, u32 row, u32 column, u32 columns, typename T::Value (&values)[RUN]) {
  typedef typename T::Stored Stored;
  auto stored = static_cast<const Stored*>(data);
  if constexpr (T::PACKED) {
    u32 first = row * packed_row_bytes(columns * T::BITS) + column / RUN * T::BITS;
    u32 bits = *reinterpret_cast<const typename PackedRun<T::BITS>::Word*>(stored + first);
#pragma unroll
    for (u32 j = 0; j < RUN; j++) values[j] = T::decode(bits >> j * T::BITS & ((1 << T::BITS) - 1));
  } else if constexpr (WHOLE) {
    Run<Stored> run = *reinterpret_cast<const Run<Stored>*>(stored + (row * columns + column));
#pragma unroll
    for (u32 j = 0; j < RUN; j++) values[j] = T::decode(run.at[j]);
  } else {
#pragma unroll
    for (u32 j = 0; j < RUN; j++) values[j] = T::decode(stored[row * columns + least(column + j, columns - 1)]);
  }
}

// The counterpart of `load_run`. A row's last run also clears the row's spare bits.
template <class T, bool WHOLE>
DEVICE void store_run(void* data, u32 row, u32 column, u32 columns, const typename T::Value (&values)[RUN]) {
  typedef typename T::Stored Stored;
  auto stored = static_cast<Stored*>(data);
  if constexpr (T::PACKED) {
    u32 first = row * packed_row_bytes(columns * T::BITS) + column / RUN * T::BITS, word = 0;
    if constexpr (T::BITS == 1) {
      // The bits add up at the low end of the float 2^23: float units are twice as many as integer ones.
      float bits = 8388608.0f;
#pragma unroll
      for (u32 j = 0; j < RUN; j++) {
        bits = fmaf((WHOLE || column + j < columns) && T::encode(values[j]) ? 1.0f : 0.0f, float(1 << j), bits);
      }
      word = __float_as_uint(bits);
    } else {
#pragma unroll
      for (u32 j = 0; j < RUN; j++) {
        if (WHOLE || column + j < columns) word |= u32(T::encode(values[j])) << j * T::BITS;
      }
    }
    typedef typename PackedRun<T::BITS>::Word Word;
    *reinterpret_cast<Word*>(stored + first) = Word(word);
    if (column + RUN >= columns) {
#pragma unroll 1
      for (u32 spare = first + T::BITS; spare % 4 != 0; spare++) stored[spare] = 0;
    }
  } else if constexpr (WHOLE) {
    Run<Stored> run;
#pragma unroll
    for (u32 j = 0; j < RUN; j++) run.at[j] = T::encode(values[j]);
    *reinterpret_cast<Run<Stored>*>(stored + (row * columns + column)) = run;
  } else {
#pragma unroll
    for (u32 j = 0; j < RUN; j++) {
      if (column + j < columns) stored[row * columns + column + j] = T::encode(values[j]);
    }
  }
}

// Gives each thread of a grid one run of a matrix.
struct Runs {
  u32 rows;
  Divisor per_row;

  // False for the threads that are left over.
  DEVICE bool locate(u32& row, u32& column) const {
    row = thread_in_grid();
    column = per_row.split(row) * RUN;
    return row < rows;
  }
};

// Integers wrap. Nothing is contracted: kernels are compiled with that turned off.
template <class X>
DEVICE X add(X a, X b) { return a + b; }
DEVICE int add(int a, int b) { return int(u32(a) + u32(b)); }

// Whether `x` takes the place of an earlier maximum.
template <class X>
DEVICE bool beats(X x, X best) { return x > best || (x != x && best == best); }
