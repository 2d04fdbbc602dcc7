// Pieces of a factor on their way from global to shared memory. They stay as they were loaded, so that
// nothing waits for the load until the stage before them has been multiplied. What does not `exist` is zero.

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

// Whether it is one of the `Codes`, which a bit is not.
template <class T, class = void>
constexpr bool IS_INTEGER = false;
template <class T>
constexpr bool IS_INTEGER<T, decltype(void(T::LOW))> = true;

// Whether a signed byte holds each of its codes.
template <class T> constexpr bool FITS_I8 = true;
template <> constexpr bool FITS_I8<U8> = false;

// Neighbouring fields of BITS in all, which one instruction loads.
template <u32 BITS>
struct alignas(BITS / 8) Fields {
  u32 at[BITS / 32];
};

// Four codes as four bytes: signed ones, if they fit.
template <class T>
DEVICE u32 widen(u32 fields) {
  if constexpr (T::BITS == 8) {
    return fields;
  } else if constexpr (T::BITS == 1) {
    return ((fields & 15) * 0x00204081 & 0x01010101) * 0xFE + 0x01010101;
  } else {
    constexpr u32 BITS = T::BITS, MASK = (1 << BITS) - 1, SIGN = 1 << (BITS - 1);
    u32 low = fields & ((1 << 4 * BITS) - 1), pairs = (low | low << (16 - 2 * BITS)) & 0x00010001 * (MASK << BITS | MASK);
    u32 bytes = (pairs | pairs << (8 - BITS)) & 0x01010101 * MASK;
    return T::LOW < 0 ? bytes + (bytes & 0x01010101 * SIGN) * ((0xFF ^ MASK) / SIGN) : bytes;
  }
}

// COUNT integer codes, in pieces of PIECE, which start on multiples of PIECE in memory too.
template <class T, u32 COUNT, u32 PIECE>
struct StagedCodes {
  static constexpr u32 BITS = T::BITS, PIECE_BITS = PIECE * BITS, PIECES = COUNT / PIECE, MASK = (1 << BITS) - 1;
  typedef Fields<(PIECE_BITS > 32 ? PIECE_BITS : 32)> Piece;

  // Bits above a piece's own mean nothing.
  Piece pieces[PIECES];
  // A bit cannot be zero, so this has a flag for each piece that is.
  u32 zeros;

  DEVICE void fetch(const void* data, Place place, bool exists, int fill, u32 i) {
    u32 field = !exists ? 0 : BITS == 1 ? fill < 0 : fill & MASK;
#pragma unroll
    for (u32& word : pieces[i].at) word = field * (0xFFFFFFFFu / MASK);
    if (exists && place.cell.inside) {
      u32 row_bytes = BITS == 8 ? place.columns : (place.columns + (32 / BITS - 1)) / (32 / BITS) * 4;
      const u8* from = static_cast<const u8*>(data) + (place.cell.row * row_bytes + place.column / (8 / BITS));
      if constexpr (PIECE_BITS >= 32) pieces[i] = *reinterpret_cast<const Piece*>(from);
      else if constexpr (PIECE_BITS == 16) pieces[i].at[0] = *reinterpret_cast<const u16*>(from);
      else pieces[i].at[0] = *from >> (PIECE_BITS < 8 ? place.column * BITS % 8 : 0);
    }
    if constexpr (BITS == 1) zeros = (i == 0 ? 0 : zeros) | u32(!exists || (!place.cell.inside && fill == 0)) << i;
  }

  // From its lowest bit on, the fields of codes `4 i` to `4 i + 3`.
  DEVICE u32 fields(u32 i) const {
    if constexpr (PIECE >= 4) {
      u32 first = 4 * i % PIECE * BITS;
      return pieces[4 * i / PIECE].at[first / 32] >> first % 32;
    } else {
      static_assert(PIECE == 1);
      u32 joined = 0;
#pragma unroll
      for (u32 j = 0; j < 4; j++) joined |= (pieces[4 * i + j].at[0] & MASK) << j * BITS;
      return joined;
    }
  }

  // The same codes, widened.
  DEVICE u32 bytes(u32 i) const {
    u32 wide = widen<T>(fields(i));
    if constexpr (BITS > 1) return wide;
    else if constexpr (PIECE >= 4) return zeros >> 4 * i / PIECE & 1 ? 0 : wide;
    else return wide & ~(((zeros >> 4 * i & 15) * 0x00204081 & 0x01010101) * 0xFF);
  }
};

// A run of a factor. `fetch` takes the whole run if WHOLE, and else its element `j`.
template <class T, bool WHOLE, bool INTEGER = IS_INTEGER<T>>
struct Staged {
  typedef typename T::Stored Stored;
  static constexpr u32 WORDS = sizeof(Stored) * RUN / 4;
  struct alignas(16) { u32 at[WHOLE ? WORDS : RUN]; } raw;

  DEVICE void fetch(const void* data, Place place, bool exists, int, u32 j) {
    const Stored* from = static_cast<const Stored*>(data);
    exists = exists && place.cell.inside;
    if constexpr (WHOLE) {
      raw = {};
      if (exists) raw = *reinterpret_cast<const decltype(raw)*>(from + (place.cell.row * place.columns + place.column));
    } else {
      raw.at[j] = exists ? bits_of(from[place.cell.row * place.columns + place.column]) : 0;
    }
  }

  static DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
  static DEVICE u32 bits_of(u16 x) { return x; }

  DEVICE float value(u32 j) const {
    if constexpr (sizeof(Stored) == 4) return __uint_as_float(raw.at[j]);
    else return T::decode(u16(WHOLE ? raw.at[j / 2] >> j % 2 * 16 : raw.at[j]));
  }

  // Elements `2 i` and `2 i + 1` as halves. With several LIMBS, each is cut into BF16 values of eight
  // bits, whose sum it is exactly. The largest is limb 0, which alone carries an infinity.
  template <u32 LIMBS, u32 ONE>
  DEVICE u32 pair(u32 i, u32 limb) const {
    if constexpr (LIMBS > 1) return upper_halves(cut(value(2 * i), limb), cut(value(2 * i + 1), limb));
    else return WHOLE ? raw.at[i] : raw.at[2 * i] | raw.at[2 * i + 1] << 16;
  }

  static DEVICE u32 upper_halves(u32 low, u32 high) { return __byte_perm(low, high, 0x7632); }

  static DEVICE u32 cut(float x, u32 limb) {
    auto top = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xFFFF0000); };
    float rest = x == top(x) ? 0.0f : x - top(x);
    return __float_as_uint(limb == 0 ? x : limb == 1 ? rest : rest - top(rest));
  }
};

template <class T, bool WHOLE>
struct Staged<T, WHOLE, true> : StagedCodes<T, RUN, WHOLE ? RUN : 1> {
  DEVICE int code(u32 j) const {
    u32 byte = this->bytes(j / 4) >> j % 4 * 8;
    return FITS_I8<T> ? int((signed char)byte) : int(u8(byte));
  }

  DEVICE float value(u32 j) const { return float(code(j)); }

  // Both kinds of half hold every code exactly.
  template <u32 LIMBS, u32 ONE>
  DEVICE u32 pair(u32 i, u32) const {
    auto half = [](float x) { return ONE == 0x3C00 ? u32(narrow_f16(x)) : __float_as_uint(x) >> 16; };
    return half(value(2 * i)) | half(value(2 * i + 1)) << 16;
  }
};

template <bool WHOLE>
struct Staged<Bit, WHOLE, false> {
  // A bit for each element. If WHOLE, those of `present` are all alike.
  u32 negative, present;

  DEVICE void fetch(const void* data, Place place, bool exists, int fill, u32 j) {
    u32 bits = exists && fill < 0 ? 0xFF : 0;
    if (exists && place.cell.inside) {
      bits = static_cast<const u8*>(data)[place.cell.row * packed_row_bytes(place.columns) + place.column / 8];
    }
    exists = exists && (place.cell.inside || fill != 0);
    if constexpr (WHOLE) {
      negative = bits;
      present = exists ? 0xFF : 0;
    } else {
      negative = (j == 0 ? 0 : negative) | (bits >> place.column % 8 & 1) << j;
      present = (j == 0 ? 0 : present) | u32(exists) << j;
    }
  }

  DEVICE int code(u32 j) const { return present >> j & 1 ? 1 - 2 * int(negative >> j & 1) : 0; }
  DEVICE float value(u32 j) const { return present >> j & 1 ? Bit::decode(negative >> j & 1) : 0.0f; }

  // One multiplication moves bits `2 i` and `2 i + 1` to the signs of two halves.
  static DEVICE u32 signs(u32 bits, u32 i) { return bits * (0x40008000 >> 2 * i) & 0x80008000; }

  template <u32 LIMBS, u32 ONE>
  DEVICE u32 pair(u32 i, u32) const {
    u32 ones = WHOLE ? (present ? ONE << 16 | ONE : 0) : (signs(present, i) >> 15) * ONE;
    return signs(negative, i) | ones;
  }
};
