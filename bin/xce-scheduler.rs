fn main() -> std::process::ExitCode {
    xce_ctl::scheduler::main()
}
