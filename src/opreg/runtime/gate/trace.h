// Evaluates the traces that `core/symbols.py` records: a planner's arithmetic and comparisons.

#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <map>
#include <memory>
#include <numeric>
#include <vector>

#include "call.h"

namespace opreg {

struct Route;

constexpr size_t MAX_REGISTERS = 1024;

// In the order of `symbols.Code`. Those from EQUAL on are guards.
enum class Code : uint8_t {
  CONSTANT, ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, SHIFT_LEFT, SHIFT_RIGHT, AND, OR, XOR, GCD,
  BIT_LENGTH, RECIPROCAL, TO_FLOAT, NARROW, WIDEN, FLOAT_SUBTRACT, FLOAT_DIVIDE,
  EQUAL, LESS, GREATER, FLOAT_EQUAL, FLOAT_LESS, FLOAT_GREATER,
};

struct Step {
  Code code;
  uint8_t is_immediate;  // `b` is a number, and not a register
  uint16_t to;           // a register, or for a guard the outcome that it expects
  uint32_t a;
  int64_t b;

  bool operator==(const Step& other) const { return !std::memcmp(this, &other, sizeof other); }

  // False if a guard comes out otherwise, or where Python's integers would not fit.
  bool run(int64_t* registers) const {
    int64_t x = registers[a], y = is_immediate ? b : registers[b], &result = registers[to];
    double u = reinterpreted<double>(x), v = reinterpreted<double>(y);
    switch (code) {
      case Code::CONSTANT: result = y; return true;
      case Code::ADD: return !__builtin_add_overflow(x, y, &result);
      case Code::SUBTRACT: return !__builtin_sub_overflow(x, y, &result);
      case Code::MULTIPLY: return !__builtin_mul_overflow(x, y, &result);
      case Code::DIVIDE:
      case Code::MODULO: {
        if (y <= 0) return false;
        bool is_over = x % y < 0;  // C++ rounds towards zero, and Python down
        result = code == Code::DIVIDE ? x / y - is_over : x % y + is_over * y;
        return true;
      }
      case Code::SHIFT_LEFT:
        return uint64_t(y) < 63 && !__builtin_mul_overflow(x, 1L << y, &result);
      case Code::SHIFT_RIGHT: result = x >> (y & 63); return uint64_t(y) < 64;
      case Code::AND: result = x & y; return true;
      case Code::OR: result = x | y; return true;
      case Code::XOR: result = x ^ y; return true;
      case Code::GCD: return x >= 0 && y >= 0 && (result = std::gcd(x, y), true);
      case Code::BIT_LENGTH: result = x ? 64 - __builtin_clzll(x) : 0; return x >= 0;
      case Code::RECIPROCAL:
        return x > 0 && (y == 64 || x < 1L << 31) && (result = reciprocal(x, y), true);
      case Code::TO_FLOAT: result = reinterpreted<int64_t>(double(x)); return true;
      case Code::NARROW: result = narrow(u, y); return u == u;
      case Code::WIDEN: result = reinterpreted<int64_t>(widen(x, y)); return true;
      case Code::FLOAT_SUBTRACT: result = reinterpreted<int64_t>(u - v); return true;
      case Code::FLOAT_DIVIDE: result = reinterpreted<int64_t>(u / v); return v != 0;
      case Code::EQUAL: return (x == y) == to;
      case Code::LESS: return (x < y) == to;
      case Code::GREATER: return (x > y) == to;
      case Code::FLOAT_EQUAL: return (u == v) == to;
      case Code::FLOAT_LESS: return (u < v) == to;
      case Code::FLOAT_GREATER: return (u > v) == to;
    }
    return false;
  }

 private:
  enum Format { SINGLE, HALF, BRAIN };

  static int64_t reciprocal(uint64_t size, int bits) {
    uint64_t excess = (size == 1 ? 1 : uint64_t(1) << (64 - __builtin_clzll(size - 1))) - size;
    if (bits == 32) return int32_t((excess << 32) / size + 1);
    return int64_t((static_cast<unsigned __int128>(excess) << 64) / size + 1);
  }

  static int64_t narrow(float value, int64_t format) {
    if (format == SINGLE) return reinterpreted<int32_t>(value);
    return int16_t(format == HALF ? c10::Half(value).x : c10::BFloat16(value).x);
  }

  static double widen(int64_t bits, int64_t format) {
    if (format == HALF) return float(c10::Half(bits, c10::Half::from_bits()));
    return reinterpreted<float>(uint32_t(bits) << (format == BRAIN ? 16 : 0));
  }
};

// Traces of calls with one key, as a tree: they share their steps up to a guard that parts them.
class Traces {
 public:
  size_t count = 0;

  std::shared_ptr<const Route> find(int64_t* registers) const {
    for (const Branch* branch = &root_;;) {
      size_t end = branch->run(registers);
      if (end == branch->steps.size() && branch->route) return branch->route;
      auto next = branch->others.find(end);
      if (next == branch->others.end()) return nullptr;
      branch = next->second.get();
    }
  }

  // Where `find` ends for the call that was traced. Returns the route that was there, if any.
  std::shared_ptr<const Route> add(c10::ArrayRef<Step> steps, std::shared_ptr<const Route> route,
                                   int64_t* registers) {
    std::vector<Step> walked;
    for (Branch* branch = &root_;;) {
      size_t end = branch->run(registers);
      walked.insert(walked.end(), branch->steps.begin(), branch->steps.begin() + end);
      auto& next = branch->others[end];
      if (next) {
        branch = next.get();
        continue;
      }
      // A planner's own caches may have made it take other steps. Then it starts over.
      bool is_shared = steps.size() >= walked.size() && steps.slice(0, walked.size()) == walked;
      next.reset(new Branch{steps.slice(is_shared ? walked.size() : 0).vec(), std::move(route)});
      count++;
      return end == branch->steps.size() ? std::move(branch->route) : nullptr;
    }
  }

 private:
  struct Branch {
    std::vector<Step> steps;
    std::shared_ptr<const Route> route;
    std::map<size_t, std::unique_ptr<Branch>> others;  // by the step that failed

    size_t run(int64_t* registers) const {
      size_t done = 0;
      while (done < steps.size() && steps[done].run(registers)) done++;
      return done;
    }
  };

  Branch root_;
};

}  // namespace opreg
