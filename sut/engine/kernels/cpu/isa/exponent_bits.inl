// The exponent primitives for processors without instructions for them: the whole part is added to kRounder,
// whose low bits then serve as a float's exponent field.

INLINE Exponent split_exponent(Floats x) {
  x = -maximum(splat(-126), -maximum(splat(-126.75f), x));
  const Floats biased = x - 0.5f + (kRounder + 127);
  return {biased, x - (biased - (kRounder + 127))};
}

INLINE Floats shift_exponent(Floats values, const Exponent& exponent) {
  return values * (Floats)((Words)exponent.whole << 23);
}
