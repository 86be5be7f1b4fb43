// Arithmetic on whole rows, which are padded to whole vectors.

void add_scaled(float* to, const float* values, float factor, int count) {
  for (int i = 0; i < count; i += kLanes)
    store(to + i, multiply_add(load<Floats>(values + i), splat(factor), load<Floats>(to + i)));
}

void add_normed(float* to, float kept, const float* values, const Norm& norm, int count) {
  const float factor = inverse_rms(values, count, norm.epsilon), *gain = norm.gain.data();
  for (int i = 0; i < count; i += kLanes)
    store(to + i, multiply_add(load<Floats>(values + i) * factor, load<Floats>(gain + i),
                               load<Floats>(to + i) * kept));
}

void gelu_gate(float* gates, const float* ups, int count) {
  for (int i = 0; i < count; i += kLanes)
    store(gates + i, gelu<true>(load<Floats>(gates + i)) * load<Floats>(ups + i));
}

// `gates` has a value for each column, or one for all.
void sigmoid_gate(float* values, int count, const float* gates, bool each_column) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats gate = each_column ? load<Floats>(gates + i) : splat(gates[0]);
    store(values + i, load<Floats>(values + i) / (1 + power_of_two<true>(gate * -kLog2E)));
  }
}
