// Operations that take each row by itself, and have no matrix.
#include "program.h"

void Program::record_by_row(const std::string& name, bool sampled, std::function<void(int)> work) {
  record(name, [this, sampled, work] {
    const int count = row_count(sampled);
    return spread(divide_up(count, kRowsWorthSharing), [&](int task, int) {
      for (int row = task * kRowsWorthSharing; row < std::min((task + 1) * kRowsWorthSharing, count); ++row)
        work(row);
    });
  });
}

void Program::add_normed(const Handle& residual, const Handle& input, Norm norm, float kept) {
  require_own(residual), require_own(input);
  require(
      residual->rows.width == input->rows.width && residual->sampled == input->sampled && !norm.gain.empty(),
      "a norm, and rows of the residual's shape, are needed");
  record_by_row("residual norm", input->sampled,
                [this, kept, to = residual->rows, from = input->rows,
                 norm = padded(std::move(norm), input->rows.width)](int row) {
                  isa_.add_normed(to.row(row), kept, from.row(row), norm, to.width);
                });
}

void Program::gelu_gate(const Handle& gates, const Handle& ups) {
  require_own(gates), require_own(ups);
  require(gates->rows.width == ups->rows.width && gates->sampled == ups->sampled,
          "the two factors differ in shape");
  record_by_row("gate", gates->sampled, [this, to = gates->rows, from = ups->rows](int row) {
    isa_.gelu_gate(to.row(row), from.row(row), to.width);
  });
}

void Program::sigmoid_gate(const Handle& input, const Handle& gates) {
  require_own(input), require_own(gates);
  const int width = gates->rows.width;
  require(input->sampled == gates->sampled && (width == 1 || width == input->rows.width),
          "a row needs one gate, or one for each column");
  record_by_row("gate", input->sampled, [this, to = input->rows, from = gates->rows](int row) {
    isa_.sigmoid_gate(to.row(row), to.width, from.row(row), from.width > 1);
  });
}

Program::Handle Program::columns(const Handle& input, int first, int width) {
  require_own(input);
  require(first >= 0 && first <= input->rows.width - width, "the columns lie outside the rows");
  const Handle output = new_rows(width, input->sampled);
  record_by_row("columns", input->sampled, [first, from = input->rows, to = output->rows](int row) {
    std::copy_n(from.row(row) + first, to.width, to.row(row));
  });
  return output;
}
