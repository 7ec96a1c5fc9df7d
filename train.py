"""Run one job, or a sweep with -m. Installed as `safari-train`."""

from safari_torch.cli.train import main

if __name__ == "__main__":
    main()
