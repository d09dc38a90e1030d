fn main() -> std::process::ExitCode {
    xce_worker::main()
}
