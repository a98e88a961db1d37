// Elementary functions on vectors, within a few units in the last place. NaN gives NaN.
#pragma once
#include "vector.h"

// e^r - 1 for the remainder r of x / log 2, and in `power` the quotient as a float's exponent.
INLINE Floats reduced_exp(Floats x, Words *power) {
  Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  *power = (Words)shifted << 23;
  Floats tail = 0.16666631f + r * (4.16665544e-02f + r * (8.35723325e-03f + r * 1.39262171e-03f));
  return r + r * r * (0.5f + r * tail);
}

// For x up to 0. Results too small for a normal float are 0.
INLINE Floats exp_of_negative(Floats x) {
  Words power;
  Floats rest = reduced_exp(at_least(x, -88.f), &power), scale = (Floats)(power + 0x3F800000u);
  return scale + scale * rest;
}

INLINE Floats exponential(Floats x) {
  // Two factors, since 2^n alone would overflow or vanish before the result does.
  Words power;
  Floats positive = choose(x > 0, 64.f, -64.f), bounded = at_most(at_least(x, -104.f), 89.f);
  Floats rest = reduced_exp(bounded, &power);
  Words part = (Words)(positive + ROUNDER) << 23;
  return (1 + rest) * (Floats)(power - part + 0x3F800000u) * (Floats)(part + 0x3F800000u);
}

// e^x - 1 for x up to 0, which keeps its precision near 0.
INLINE Floats expm1_of_negative(Floats x) {
  Words power;
  Floats rest = reduced_exp(at_least(x, -88.f), &power), scale = (Floats)(power + 0x3F800000u);
  return (scale - 1) + scale * rest;
}

INLINE Floats sigmoid(Floats x) {
  Floats small = exp_of_negative(-absolute(x));
  return choose(x < 0, small, 1.f) / (1 + small);
}

INLINE Floats hyperbolic_tangent(Floats x) {
  Floats less = expm1_of_negative(-2 * absolute(x));
  return __builtin_elementwise_copysign(less / (2 + less), x);
}

// log(1 + e^x), by the series of log((1 + s) / (1 - s)).
INLINE Floats softplus(Floats x) {
  Floats small = exp_of_negative(-absolute(x)), s = small / (2 + small), z = s * s;
  Floats tail = 2.f / 7 + z * (2.f / 9 + z * (2.f / 11 + z * (2.f / 13)));
  return at_least(x, 0.f) + s * (2 + z * (2.f / 3 + z * (2.f / 5 + z * tail)));
}

// A rational function, fitted to erf(x) / x on [0, 3.92], beyond which erf rounds to 1.
INLINE Floats error_function(Floats x) {
  Floats t = at_most(at_least(x, -3.92f), 3.92f), z = t * t;
  Floats above = 3.76565295e-03f + z * (2.84883768e-04f + z * 2.05008400e-06f);
  above = 1.12837915e+00f + z * (1.90407274e-01f + z * (5.27488343e-02f + z * above));
  Floats below = 1.49692882e-02f + z * (1.16254469e-03f + z * 3.80917359e-05f);
  below = 1 + z * (5.02076794e-01f + z * (1.14109449e-01f + z * below));
  return choose(absolute(x) >= 3.92f, __builtin_elementwise_copysign((Floats)1, x),
                t * above / below);
}

INLINE Floats gelu(Floats x) { return 0.5f * x * (1 + error_function(x * 0.707106781f)); }

INLINE Floats gelu_by_tanh(Floats x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }
