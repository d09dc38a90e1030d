fn main() -> std::process::ExitCode {
    xce_ctl::main()
}
