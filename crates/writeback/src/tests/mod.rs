mod fake;
mod options;
mod properties;
mod scenarios;
mod sharing;

use proptest::test_runner::{Config, RngSeed};

const MIB: u64 = 1 << 20;

/// The same cases on every run, unless PROPTEST_RNG_SEED asks for others.
fn seeded() -> Config {
    let config = Config::default();
    let rng_seed =
        if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    Config { rng_seed, failure_persistence: None, ..config }
}
