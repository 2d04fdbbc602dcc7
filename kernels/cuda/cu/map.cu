// Runs a generated `Program` on every run of a matrix.

template <class Program, u32 LEAST>
struct Map {
  static constexpr u32 BLOCKS = LEAST;

  struct Args {
    Runs runs;
    typename Program::Args program;
  };

  static DEVICE void run(const Args& args) {
    u32 row, column;
    if (args.runs.locate(row, column)) Program::run(args.program, row, column);
  }
};
